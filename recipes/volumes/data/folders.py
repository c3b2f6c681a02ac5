"""Which files in a folder are scans, and which of them are modalities of one scan."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from recipes.volumes.data.dicom import is_dicom
from recipes.volumes.data.nifti import SUFFIXES, stem
from toolkit import files, logger


def list_scans(folder: Path) -> list[Path]:
    """A tree's scan files, and its folders of DICOM files. Other files are named in a warning."""
    others: list[str] = []
    scans = [folder / name for name in files.list_files(folder, SUFFIXES, others)]
    series = dict.fromkeys((folder / name).parent for name in others if is_dicom(folder / name))
    used = {path for scan in (*scans, *series) for path in stored_files(scan)}
    if unused := [name for name in others if folder / name not in used]:
        logger.warning(f"left out of {folder}, as not scans: {files.count_and_name(unused)}")
    return [*scans, *series]


def stored_files(scan: Path) -> list[Path]:
    """The files that hold a scan: a series' slices, a header and its raw voxels, or just itself."""
    if scan.is_dir():
        return [path for path in sorted(scan.iterdir()) if is_dicom(path)]
    if scan.suffix.lower() in (".nhdr", ".mhd"):
        voxels = (scan.with_suffix(suffix) for suffix in (".raw", ".zraw", ".raw.gz"))
        return [scan, *filter(Path.is_file, voxels)]
    return [scan]


def split_modality(path: Path) -> tuple[str, int | None]:
    """The case and the channel in nnU-Net's `CASE_0001.nii.gz`. Other names have no channel."""
    match = re.fullmatch(r"(.+)_([0-9]{4})", stem(path))
    return (match[1], int(match[2])) if match else (stem(path), None)


def group_modalities(paths: Iterable[Path]) -> dict[Path, list[Path]]:
    """Each case's files in channel order, keyed by its folder and name."""
    cases = defaultdict(list)
    for path in sorted(paths, key=lambda path: (path.parent, stem(path))):
        cases[path.parent / split_modality(path)[0]].append(path)
    return cases


def modalities_beside(path: Path) -> list[Path]:
    """For `CASE_0000.nii.gz`, all of `CASE_0000`, `CASE_0001` and so on. Else just the path."""
    case, channel = split_modality(path)
    if channel is None:
        return [path]
    ending, found = path.name.removeprefix(stem(path)), list[Path]()
    while (following := path.with_name(f"{case}_{len(found):04d}{ending}")).exists():
        found.append(following)
    return found if path in found else [path]

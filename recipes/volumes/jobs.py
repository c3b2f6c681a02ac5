"""What `steadyloop segment` reads and writes, settled before any scan is segmented."""

import csv
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from recipes.volumes.config import Config
from recipes.volumes.data.folders import list_scans, split_modality
from recipes.volumes.data.nifti import WRITTEN_SUFFIXES, Scan, is_nifti, stem
from recipes.volumes.data.preprocessing import open_for_model
from toolkit import UserError, files, logger, require

# These keep their voxels in a second file. Results go in the form that needs only one.
_ONE_FILE_FORMS = {".nhdr": ".nrrd", ".mhd": ".mha"}


@dataclass(frozen=True)
class Job:
    """One scan, and where its label map goes."""

    name: str
    """The scan's path within the folder that was named. Several modalities go by their case."""
    scan: Scan
    out: Path

    @property
    def probabilities(self) -> Path:
        name = stem(self.out)
        return self.out.with_name(f"{name}_probabilities{self.out.name.removeprefix(name)}")


def plan_jobs(source: Path, out: Path, config: Config) -> list[Job]:
    """A job for the scan `source`, or for each scan in that folder. Only headers are read."""
    names_a_file = out.name.lower().endswith(WRITTEN_SUFFIXES)
    paths = list_scans(source) if source.is_dir() else [source]
    require(paths, f"the folder {source} holds no NIfTI, NRRD, MetaImage or DICOM files")
    is_one_scan = paths == [source]
    require(is_one_scan or not names_a_file, f"{source} is a folder, so --out must name one too")
    require(
        names_a_file or out.is_dir() or not (is_one_scan and out.suffix),
        f"--out {out} must end in .nii or .nii.gz (or .nrrd or .mha), or name a folder",
    )
    jobs = []
    for path, scan in _open_all(paths, config).items():
        named = Path(os.path.abspath(path))  # noqa: PTH100  (So that `.` has a name.)
        ending = named.name.removeprefix(stem(named))
        ending = _ONE_FILE_FORMS.get(ending.lower(), ending) or ".nii.gz"
        folder = Path() if path == source else path.parent.relative_to(source)
        name = folder / (split_modality(path)[0] if scan.modalities else stem(named))
        target = out if names_a_file else out / f"{name}{ending}"
        jobs.append(
            Job((name if scan.modalities else folder / named.name).as_posix(), scan, target)
        )
    return jobs


def _open_all(paths: list[Path], config: Config) -> dict[Path, Scan]:
    scans: dict[Path, Scan] = {}
    opened: set[str] = set()
    has_nifti = any(map(is_nifti, paths))
    for path in paths:
        if str(path) in opened:
            continue
        try:
            scans[path] = open_for_model(path, config)
            opened.update(modality.name for modality in scans[path].modalities)
        except UserError as error:
            # Beside NIfTI files, others are often their sources or annotations.
            if is_nifti(path) or not has_nifti:
                raise
            logger.warning(f"left out: {error}")
    return scans


def check_outputs(outputs: Iterable[Path], jobs: Iterable[Job], overwrite: bool) -> None:
    """Refuse to replace an input, to write a file twice, or to replace one without `overwrite`."""
    scans = [scan for job in jobs for scan in (job.scan, *job.scan.modalities)]
    inputs, planned = {_identity(Path(scan.name)) for scan in scans}, set()
    for path in outputs:
        require(path not in planned, f"two results would be written to {path}; rename a scan")
        planned.add(path)
        is_input = path.exists() and _identity(path) in inputs
        require(not is_input, f"{path} is an input; choose another --out")
        require(not path.is_dir(), f"{path} is a folder, so no file can be written there")
        is_free = overwrite or not os.path.lexists(path)
        require(is_free, f"{path} exists; add --overwrite to replace it")


def _identity(path: Path) -> tuple[int, int]:
    """The same for every name of a file: through links, and in any case where case is ignored."""
    status = path.stat()
    return status.st_dev, status.st_ino


def write_volumes(path: Path, volumes: Mapping[str, Mapping[str, float]]) -> None:
    """Write a CSV with a row for each scan, and a column of millilitres for each structure."""
    structures = next(iter(volumes.values()))
    with (
        files.atomic(path) as partial,
        partial.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        table = csv.writer(file)
        table.writerow(["scan", *(_as_text(f"{name}_ml") for name in structures)])
        for scan, row in volumes.items():
            table.writerow([_as_text(scan), *(f"{volume:.6g}" for volume in row.values())])


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell

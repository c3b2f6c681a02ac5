"""The work of `steadyloop segment`. Every output is checked before any scan is segmented."""

import argparse
import csv
import io
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from recipes.volumes.config import Config
from recipes.volumes.data.preprocessing import open_for_model
from recipes.volumes.data.scans import (
    WRITTEN_SUFFIXES,
    Scan,
    is_nifti,
    list_scans,
    save_image,
    split_modality,
    stem,
)
from recipes.volumes.inference import Segmenter
from toolkit import UserError, files, logger, require
from toolkit.performance import keep_freed_memory

# These formats keep their voxels in a second file, so results use their one-file forms.
_ONE_FILE_FORMS = {".nhdr": ".nrrd", ".mhd": ".mha"}


@dataclass(frozen=True)
class Job:
    """One scan, and where its label map goes."""

    name: str
    """The scan's path within the input folder, or the case's name for several modalities."""
    scan: Scan
    out: Path

    @property
    def probabilities(self) -> Path:
        name = stem(self.out)
        return self.out.with_name(f"{name}_probabilities{self.out.name.removeprefix(name)}")


def segment(arguments: argparse.Namespace) -> None:
    """Segment the scans that the command line names, and write the results."""
    keep_freed_memory()
    table = arguments.volumes
    require(not table or table.suffix.lower() == ".csv", f"--volumes {table} must end in .csv")
    options = {key: getattr(arguments, key) for key in ("compile", "flips", "largest_component")}
    segmenter = Segmenter.load(arguments.model, arguments.config, **options)
    jobs = _plan_jobs(arguments.scan, arguments.out, segmenter.config)
    outputs = [job.out for job in jobs] + [table] * bool(table)
    for job in jobs:
        segmenter.require_fit(job.scan, probabilities=arguments.probabilities)
        outputs += [job.probabilities] * arguments.probabilities
    _check_outputs(outputs, jobs, arguments.overwrite)

    volumes = {}
    for job in jobs:
        if arguments.probabilities:
            labels, probabilities = segmenter.with_probabilities(job.scan)
            save_image(probabilities, job.probabilities)
        else:
            labels = segmenter(job.scan)
        save_image(labels, job.out)
        logger.info(f"wrote {job.out}")
        if table:
            volumes[job.name] = segmenter.volumes(labels)
    if table:
        _write_volumes(table, volumes)
        logger.info(f"wrote {table}")


def _plan_jobs(source: Path, out: Path, config: Config) -> list[Job]:
    """Plan a job for the scan `source`, or for each scan in that folder, from headers alone."""
    names_a_file = out.name.lower().endswith(WRITTEN_SUFFIXES)
    paths = list_scans(source) if source.is_dir() else [source]
    if source.resolve() in out.resolve().parents:  # Earlier label maps are no scans.
        paths = [path for path in paths if out.resolve() not in path.resolve().parents]
    require(paths, f"the folder {source} holds no NIfTI, NRRD, MetaImage or DICOM files")
    is_one_scan = paths == [source]
    require(is_one_scan or not names_a_file, f"{source} is a folder, so --out must name one too")
    require(
        names_a_file or out.is_dir() or not (is_one_scan and out.suffix),
        f"--out {out} must end in .nii or .nii.gz (or .nrrd or .mha), or name a folder",
    )
    jobs = []
    for path, scan in _open_all(paths, config).items():
        named = Path(os.path.abspath(path))  # noqa: PTH100  (This gives `.` a name.)
        ending = named.name.removeprefix(stem(named))
        ending = _ONE_FILE_FORMS.get(ending.lower(), ending) or ".nii.gz"
        folder = Path() if path == source else path.parent.relative_to(source)
        name = folder / (split_modality(path)[0] if scan.modalities else stem(named))
        target = out if names_a_file else out / f"{name}{ending}"
        shown = name if scan.modalities else folder / named.name
        jobs.append(Job(shown.as_posix(), scan, target))
    return jobs


def _open_all(paths: list[Path], config: Config) -> dict[Path, Scan]:
    """Open each scan once, although its modalities may be several of the `paths`."""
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


def _check_outputs(outputs: Iterable[Path], jobs: Iterable[Job], overwrite: bool) -> None:
    """Refuse to replace an input, to write a file twice, or to replace one without `overwrite`."""
    scans = [scan for job in jobs for scan in (job.scan, *job.scan.modalities)]
    inputs, planned = {_identity(Path(scan.name)) for scan in scans}, set()
    for path in outputs:
        require(path not in planned, f"two results would be written to {path}; rename a scan")
        planned.add(path)
        is_input = path.exists() and _identity(path) in inputs
        require(not is_input, f"{path} is an input; choose another --out")
        require(not path.is_dir(), f"{path} is a folder, so no file can be written there")
        files.require_replaceable(path, overwrite)
        folder = next(parent for parent in path.parents if parent.exists())
        is_writable = folder.is_dir() and os.access(folder, os.W_OK)
        require(is_writable, f"cannot write {path}: {folder} is not a writable folder")


def _identity(path: Path) -> tuple[int, int]:
    """Return a key that all names of a file share, through links or in another letter case."""
    status = path.stat()
    return status.st_dev, status.st_ino


def _write_volumes(path: Path, volumes: Mapping[str, Mapping[str, float]]) -> None:
    """Write a CSV with a row for each scan, and a column of millilitres for each structure."""
    structures, text = next(iter(volumes.values())), io.StringIO()
    table = csv.writer(text)
    table.writerow(["scan", *(_as_text(f"{name}_ml") for name in structures)])
    for scan, row in volumes.items():
        table.writerow([_as_text(scan), *(f"{volume:.6g}" for volume in row.values())])
    with files.atomic(path) as partial:
        partial.write_bytes(text.getvalue().encode(errors="replace"))


def _as_text(cell: str) -> str:
    """Quote a cell that starts like a formula, which a spreadsheet would run."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell

"""`steadyloop segment`."""

import argparse
from pathlib import Path
from typing import Any

from toolkit import UserError, files, logger, require
from toolkit.config import MODEL_HELP


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("segment", help="label the structures in 3-D scans")
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("scan", metavar="SCAN", type=Path, help="a NIfTI file, or a folder of them")
    parser.add_argument("-o", "--out", type=Path, required=True, help="NAME.nii.gz, or a folder")
    parser.add_argument("-c", "--config", help="the preset or YAML file of an original checkpoint")
    parser.add_argument("--overwrite", action="store_true", help="replace existing label maps")
    parser.add_argument("--compile", action="store_true", help="faster for hundreds of scans")
    parser.set_defaults(run=_segment)


def _segment(arguments: argparse.Namespace) -> None:
    from recipes.volumes.data.nifti import Scan
    from recipes.volumes.data.preprocessing import require_fit
    from recipes.volumes.inference import Segmenter

    jobs = _jobs(arguments.scan.expanduser(), arguments.out.expanduser(), arguments.overwrite)
    scans = [Scan.open(path) for path in jobs]
    segmenter = Segmenter.load(arguments.model, arguments.config, compile=arguments.compile)
    for scan in scans:
        require_fit(scan, segmenter.config)
    for scan, out in zip(scans, jobs.values(), strict=True):
        try:
            with files.atomic(out) as partial:
                partial.touch()  # Fail on an unwritable folder before inference, not after.
                segmenter(scan.nifti).to_filename(partial)
        except OSError as error:
            raise UserError(f"cannot write {out}: {error.strerror}") from None
        logger.info(f"wrote {out}")


def _jobs(source: Path, out: Path, overwrite: bool) -> dict[Path, Path]:
    """Map each scan's path to its label map's. Refuses to replace an input."""
    from recipes.volumes.data.nifti import SUFFIXES

    names_a_file = out.name.lower().endswith(SUFFIXES)
    if source.is_dir():
        require(not names_a_file, f"{source} is a folder, so --out must name a folder too")
        jobs = {source / name: out / name for name in files.list_files(source, SUFFIXES)}
        require(jobs, f"the folder {source} holds no .nii or .nii.gz files")
    else:
        require(
            names_a_file or out.is_dir() or not out.suffix,
            f"--out {out} must end in .nii or .nii.gz, or name a folder",
        )
        jobs = {source: out if names_a_file else out / source.name}
    scans = {path.resolve() for path in jobs}
    for target in jobs.values():
        require(target.resolve() not in scans, f"{target} is an input; choose another --out")
        require(overwrite or not target.exists(), f"{target} exists; add --overwrite to replace it")
    return jobs

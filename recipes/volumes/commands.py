"""`steadyloop segment`."""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from toolkit import UserError, files, logger, require
from toolkit.config import MODEL_HELP


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("segment", help="label the structures in 3-D scans")
    add, path = parser.add_argument, files.user_path
    add("model", metavar="MODEL", nargs="+", help=f"{MODEL_HELP}; several make an ensemble")
    add("scan", metavar="SCAN", type=path, help="NIfTI, NRRD, MetaImage or DICOM, or a folder")
    add("-o", "--out", type=path, required=True, help="NAME.nii.gz, .nrrd or .mha, or a folder")
    add("-c", "--config", help="the preset or YAML file of an original checkpoint")
    add("--overwrite", action="store_true", help="replace existing results")
    add("--compile", action="store_true", help="faster for hundreds of scans")
    add("--probabilities", action="store_true", help="also write NAME_probabilities")
    add(
        "--flips",
        action=argparse.BooleanOptionalAction,
        help="average over the flips that the model trained with (default: as it was validated)",
    )
    add("--largest_component", action="store_true", help="keep each structure's largest part")
    add("--volumes", metavar="CSV", type=path, help="also write each structure's millilitres")
    parser.set_defaults(run=_segment)


def _segment(arguments: argparse.Namespace) -> None:
    from recipes.volumes.data.nifti import save_image
    from recipes.volumes.inference import Segmenter
    from recipes.volumes.jobs import check_outputs, plan_jobs, write_volumes

    table = arguments.volumes
    require(not table or table.suffix.lower() == ".csv", f"--volumes {table} must end in .csv")
    segmenter = Segmenter.load(
        arguments.model,
        arguments.config,
        compile=arguments.compile,
        flips=arguments.flips,
        largest_component=arguments.largest_component,
    )
    jobs = plan_jobs(arguments.scan, arguments.out, segmenter.config)
    outputs = [job.out for job in jobs] + [table] * bool(table)
    for job in jobs:
        segmenter.require_fit(job.scan, probabilities=arguments.probabilities)
        outputs += [job.probabilities] * arguments.probabilities
    check_outputs(outputs, jobs, arguments.overwrite)
    for path in {path.parent: path for path in outputs}.values():
        # Fail on an unwritable folder before inference, not after.
        with _writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()

    volumes = {}
    for job in jobs:
        if arguments.probabilities:
            labels, probabilities = segmenter.with_probabilities(job.scan)
            with _writing(job.probabilities):
                save_image(probabilities, job.probabilities)
        else:
            labels = segmenter(job.scan)
        with _writing(job.out):
            save_image(labels, job.out)
        logger.info(f"wrote {job.out}")
        if table:
            volumes[job.name] = segmenter.volumes(labels)
    if table:
        with _writing(table):
            write_volumes(table, volumes)
        logger.info(f"wrote {table}")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    files.require_no_dangling_link(path.parent)
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None

"""`steadyloop inpaint`."""

import argparse
from pathlib import Path
from typing import Any

from toolkit import UserError, logger, require
from toolkit.config import MODEL_HELP


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("inpaint", help="fill the holes in photos")
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("image", metavar="IMAGE", type=Path, help="a photo, or a folder of them")
    parser.add_argument(
        "mask", metavar="MASK", type=Path, help="white is the hole; a file or a folder"
    )
    parser.add_argument(
        "-o", "--out", type=Path, required=True, help="a file, or a folder for PNGs"
    )
    parser.add_argument("--window", type=int, help="the longest side that the network sees at once")
    for flag, name in (("tsr", "TSR"), ("ssu", "SSU"), ("detector", "LSM-HAWP")):
        parser.add_argument(
            f"--{flag}", metavar="FILE", help=f"{name} weights for a published ZITS generator"
        )
    parser.add_argument(
        "--overwrite", action="store_true", help="earlier results are replaced, with or without it"
    )
    add_generator_flag(parser)
    parser.set_defaults(run=_inpaint)


def add_generator_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--generator.factory",
        dest="generator_factory",
        metavar="MODULE:NAME",
        help="the code of an inpainter that was trained with this flag",
    )


def _inpaint(arguments: argparse.Namespace) -> None:
    from tqdm import tqdm

    from recipes.inpainting.data.pairing import plan_jobs
    from recipes.inpainting.inference import Inpainter

    jobs = plan_jobs(*(getattr(arguments, name).expanduser() for name in ("image", "mask", "out")))
    names = ("tsr", "ssu", "detector", "window", "generator_factory")
    inpainter = Inpainter.load(arguments.model, **{name: vars(arguments)[name] for name in names})
    failures = 0
    for job in tqdm(jobs, unit="photo", disable=len(jobs) == 1 or None):
        try:
            inpainter.fill_file(job.image, job.mask, job.out)
        except UserError as error:
            if len(jobs) == 1:
                raise
            logger.warning(f"{error}; skipping it")
            failures += 1
    done = len(jobs) - failures
    require(
        not failures,
        f"{failures} of the {len(jobs)} photos could not be filled; {done} are in {arguments.out}",
    )
    logger.info(f"wrote {jobs[0].out}" if done == 1 else f"wrote {done} photos to {arguments.out}")

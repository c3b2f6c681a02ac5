"""The `steadyloop inpaint` command."""

import argparse
from typing import Any

from toolkit import logger
from toolkit.config import MODEL_HELP


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("inpaint", help="fill the holes in photos")
    add = parser.add_argument
    add("model", metavar="MODEL", help=f"big-lama, which is downloaded; or {MODEL_HELP}")
    add("image", metavar="IMAGE", help="a photo, or a folder of them")
    add("mask", metavar="MASK", help="white, painted or erased is the hole; a file or a folder")
    add("-o", "--out", required=True, help="a file, or a folder")
    add("--grow", type=int, default=0, metavar="PIXELS", help="widen the hole, to take in a rim")
    add("--feather", type=int, default=0, metavar="PIXELS", help="fade the fill out past the hole")
    add("--invert_mask", action="store_true", help="fill the other part of the mask")
    add("--refine", action="store_true", help="keep wide holes in large photos sharp; slow")
    add("--guide", metavar="STROKES", help="white strokes on black, for a ZITS model to follow")
    add("--structure_out", metavar="OUT", help="also write a ZITS model's edges and lines")
    add("--format", help="png (the default), jpg, tif, webp, bmp, or same as each photo")
    add("--skip_existing", action="store_true", help="leave out photos that have a result")
    add("--overwrite", action="store_true", help="replace files that exist")
    add("--strip_metadata", action="store_true", help="drop location, camera and all other tags")
    add("--window", type=int, help="the longest side that the network sees at once")
    for flag, name in (("tsr", "TSR"), ("ssu", "SSU"), ("detector", "LSM-HAWP")):
        add(f"--{flag}", metavar="FILE", help=f"{name} weights for a published ZITS generator")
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
    from recipes.inpainting.compositing import check_margins
    from recipes.inpainting.inference import Inpainter, fill_jobs
    from recipes.inpainting.pairing import plan_jobs
    from toolkit.performance import keep_freed_memory

    def flags(*names: str) -> dict[str, Any]:
        return {name: getattr(arguments, name) for name in names}

    check_margins(**flags("grow", "feather"))
    targets = flags("out", "structure_out", "format", "overwrite", "skip_existing")
    jobs = plan_jobs(**flags("image", "mask"), **targets)
    if not jobs:
        return
    keep_freed_memory()
    inpainter = Inpainter(**flags("model", "tsr", "ssu", "detector", "window", "generator_factory"))
    options = flags("guide", "grow", "feather", "invert_mask", "refine")
    fill_jobs(inpainter, jobs, **options, **flags("overwrite", "strip_metadata"))
    written = jobs[0].out if len(jobs) == 1 else f"{len(jobs)} photos to {arguments.out}"
    logger.info(f"wrote {written}")

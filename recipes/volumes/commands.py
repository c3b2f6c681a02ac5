"""The flags of `steadyloop segment`. They are parsed before torch is imported."""

import argparse
from typing import Any

from toolkit import files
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
    from recipes.volumes.jobs import segment

    segment(arguments)

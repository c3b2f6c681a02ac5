"""The `steadyloop` command: use and export trained models, and list runs.

Each domain folder brings a `commands.py` that imports no torch until it is used, with:

    RECIPES                   the names of the recipes whose models it handles
    add_commands(commands)    adds its sub-commands, each with a `run(arguments)` default
    recognises(path)          whether a file is one of the original project's checkpoints
    export(model, out)        writes a model folder, or ONNX if `out` ends in .onnx
"""

import argparse
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from toolkit import UserError, exit_on_user_error
from toolkit.config import MODEL_HELP, Parser
from toolkit.logs import describe_runs


def _domains() -> list[ModuleType]:
    found = sorted(Path(__file__).parent.glob("*/commands.py"))
    return [importlib.import_module(f"recipes.{path.parent.name}.commands") for path in found]


def _export(arguments: argparse.Namespace) -> None:
    from toolkit.checkpoint import SavedModel, find_model

    model = find_model(arguments.model)
    if isinstance(model, SavedModel):
        owners = (domain for domain in _domains() if model.recipe in domain.RECIPES)
    else:
        owners = (domain for domain in _domains() if domain.recognises(model))
    owner = next(owners, None)
    if owner is None:
        raise UserError(f"{arguments.model} is not a model that can be exported")
    owner.export(model, arguments.out.expanduser())


def _runs(arguments: argparse.Namespace) -> None:
    folder = (arguments.folder or Path("runs")).expanduser()
    is_new = arguments.folder is None and not folder.exists()
    print("there are no runs here yet" if is_new else describe_runs(folder))


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(prog="steadyloop", description="Use and export models, and list runs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for domain in _domains():
        domain.add_commands(commands)

    export = commands.add_parser("export", help="write a model folder or an ONNX file")
    export.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    export.add_argument("-o", "--out", type=Path, required=True, help="a new folder, or NAME.onnx")
    export.set_defaults(run=_export)

    runs = commands.add_parser("runs", help="list runs, with their progress and best scores")
    runs.add_argument("folder", metavar="FOLDER", type=Path, nargs="?", help="(default: runs)")
    runs.set_defaults(run=_runs)

    with exit_on_user_error():
        arguments = parser.parse_args(sys.argv[1:] if argv is None else argv)
        arguments.run(arguments)


if __name__ == "__main__":
    main()

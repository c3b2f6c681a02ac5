"""The `steadyloop` command: use and export trained models, and list runs.

Each domain folder brings a `commands.py` that imports no torch until it is used, with:

    RECIPES                   the names of the recipes whose models it handles
    add_commands(commands)    adds its sub-commands, each with a `run(arguments)` default
    recognises(path)          whether a file is one of the original project's checkpoints
    export(model, out)        writes a model folder, or ONNX if `out` ends in .onnx
    add_export_flags(parser)  optional: flags of `export`, which reach it as keywords when given
"""

import argparse
import importlib
import inspect
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType

from toolkit import UserError, exit_on_user_error, files, logger, require
from toolkit.config import MODEL_HELP, Parser
from toolkit.logs import describe_runs

# The arguments of `export` that are not a domain's.
_SHARED = ("model", "out", "overwrite", "run")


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
    options = {key: value for key, value in vars(arguments).items() if value and key not in _SHARED}
    for key in options.keys() - inspect.signature(owner.export).parameters.keys():
        raise UserError(f"{arguments.model} is a kind of model that has no {key.replace('_', ' ')}")
    out = arguments.out.expanduser()
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        owner.export(model, out, **options)
        return

    source = model.folder if isinstance(model, SavedModel) else model
    require(
        not source.resolve().is_relative_to(out.resolve()),
        f"{out} already exists, and holds the model itself; choose another -o",
    )
    require(
        _is_export(out),
        f"{out} already exists, and is not just an earlier export; choose another -o",
    )
    require(arguments.overwrite, f"{out} exists; add --overwrite to replace it")
    _replace(out, lambda staged: owner.export(model, staged, **options))


def _is_export(path: Path) -> bool:
    """Whether it is an ONNX file, or an exported folder to which nobody has added files."""
    if path.suffix.lower() == ".onnx":
        return path.is_file()
    manifest = path / "manifest.json"
    record = files.read_json(manifest) if manifest.is_file() else None
    # Only a training checkpoint's manifest has a clock.
    if not isinstance(record, dict) or "format_version" not in record or "clock" in record:
        return False
    written = {*record.get("files", ()), manifest.name, "README.md"}
    return all(child.name in written for child in path.iterdir())


def _replace(out: Path, write: Callable[[Path], None]) -> None:
    """Have `write` make the new export beside `out`, and swap it in once it is complete."""
    target = out.resolve()
    try:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as scratch:
            staged = Path(scratch, out.name or target.name)
            write(staged)
            if target.is_dir():  # A rename cannot replace a folder that has files.
                target.rename(f"{staged}.old")
            staged.replace(target)
    except OSError as error:
        raise UserError(f"cannot replace {out}: {error.strerror}") from None
    logger.info(f"moved it to {out}, in place of the earlier export")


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
    export.add_argument("--overwrite", action="store_true", help="replace an earlier export")
    for domain in _domains():
        if hasattr(domain, "add_export_flags"):
            domain.add_export_flags(export)
    export.set_defaults(run=_export)

    runs = commands.add_parser("runs", help="list runs, with their progress and best scores")
    runs.add_argument("folder", metavar="FOLDER", type=Path, nargs="?", help="(default: runs)")
    runs.set_defaults(run=_runs)

    with exit_on_user_error():
        arguments = parser.parse_args(sys.argv[1:] if argv is None else argv)
        arguments.run(arguments)


if __name__ == "__main__":
    main()

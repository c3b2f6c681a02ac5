"""The `steadyloop` command: use and export trained models, and list runs.

Each domain's `commands.py` adds its own sub-commands, and imports no torch until one of them runs.
"""

import argparse
import importlib
import pkgutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from recipes.inpainting.commands import add_generator_flag
from toolkit import UserError, exit_on_user_error, files, logger, require
from toolkit.config import MODEL_HELP, Parser
from toolkit.logs import describe_runs

# The domain of each recipe whose models can be used and exported.
DOMAINS = {"ftr": "inpainting", "tracker": "tracking", "policy": "rl", "segmentation": "volumes"}


def _domain_of_original(path: Path) -> str | None:
    """The domain that reads this checkpoint of an original project. AllenAct's cannot be read."""
    for domain in ("inpainting", "tracking", "volumes"):
        # Another domain's file may be refused, and so may a domain whose extra is not installed.
        with suppress(UserError):
            if pkgutil.resolve_name(f"recipes.{domain}.loading:is_original_checkpoint")(path):
                return domain
    return None


def _export(arguments: argparse.Namespace) -> None:
    from toolkit.checkpoint import find_model, read_weights_file

    model = find_model(arguments.model)
    source = model if isinstance(model, Path) else model.folder
    domain = _domain_of_original(model) if isinstance(model, Path) else DOMAINS.get(model.recipe)
    if not domain and source.is_file():
        read_weights_file(source)  # If it is damaged, this says how.
    require(domain, f"{arguments.model} is not a model that can be exported")
    code = [arguments.generator_factory] if arguments.generator_factory else []
    require(domain == "inpainting" or not code, f"{arguments.model} has no generator factory")
    export = importlib.import_module(f"recipes.{domain}.export").export
    out = arguments.out.expanduser()
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        export(model, out, *code)
    else:
        require(
            not source.resolve().is_relative_to(out.resolve()),
            f"{out} already exists, and holds the model itself; choose another -o",
        )
        require(
            _is_export(out),
            f"{out} already exists, and is not just an earlier export; choose another -o",
        )
        require(arguments.overwrite, f"{out} exists; add --overwrite to replace it")
        _replace(out, lambda staged: export(model, staged, *code))
    logger.info(f"wrote {out}")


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


def _runs(arguments: argparse.Namespace) -> None:
    folder = (arguments.folder or Path("runs")).expanduser()
    is_new = arguments.folder is None and not folder.exists()
    print("there are no runs here yet" if is_new else describe_runs(folder))


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(prog="steadyloop", description="Use and export models, and list runs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for domain in DOMAINS.values():
        importlib.import_module(f"recipes.{domain}.commands").add_commands(commands)

    export = commands.add_parser("export", help="write a model folder or an ONNX file")
    export.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    export.add_argument("-o", "--out", type=Path, required=True, help="a new folder, or NAME.onnx")
    export.add_argument("--overwrite", action="store_true", help="replace an earlier export")
    add_generator_flag(export)
    export.set_defaults(run=_export)

    runs = commands.add_parser("runs", help="list runs, with their progress and best scores")
    runs.add_argument("folder", metavar="FOLDER", type=Path, nargs="?", help="(default: runs)")
    runs.set_defaults(run=_runs)

    with exit_on_user_error():
        arguments = parser.parse_args(sys.argv[1:] if argv is None else argv)
        arguments.run(arguments)


if __name__ == "__main__":
    main()

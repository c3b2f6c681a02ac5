"""The `steadyloop` command: use and export trained models, compare runs, and check scripts.

Each domain's `commands.py` adds its own sub-commands, and imports no torch until one of them runs.
"""

import argparse
import importlib
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from recipes.domains import DOMAINS, find_domain
from recipes.inpainting.commands import add_generator_flag
from recipes.rl.commands import add_encoder_flag
from recipes.serve.commands import add_serve
from toolkit import UserError, exit_on_user_error, files, logger, require
from toolkit.check import DEFAULT_STEPS, check_script
from toolkit.config import MODEL_HELP, Parser
from toolkit.logs import compare_runs, describe_runs


def _export(arguments: argparse.Namespace) -> None:
    model, domain = find_domain(arguments.model)
    source = model if isinstance(model, Path) else model.folder
    code = [arguments.generator_factory] if arguments.generator_factory else []
    require(domain == "inpainting" or not code, f"{arguments.model} has no generator factory")
    if encoder := getattr(arguments, "network.encoder"):
        require(domain == "rl", f"{arguments.model} is no policy, so it takes no --network.encoder")
        code = [encoder]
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


def _compare(arguments: argparse.Namespace) -> None:
    print(compare_runs(arguments.runs, arguments.out))


def _check(arguments: argparse.Namespace) -> None:
    if not check_script(arguments.script, arguments.flags, arguments.steps):
        sys.exit(1)


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(
        prog="steadyloop",
        description="Use models, compare runs, and check scripts.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for domain in DOMAINS.values():
        importlib.import_module(f"recipes.{domain}.commands").add_commands(commands)

    add_serve(commands)

    export = commands.add_parser("export", help="write a model folder or an ONNX file")
    export.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    export.add_argument("-o", "--out", type=Path, required=True, help="a new folder, or NAME.onnx")
    export.add_argument("--overwrite", action="store_true", help="replace an earlier export")
    add_generator_flag(export)
    add_encoder_flag(export)
    export.set_defaults(run=_export)

    runs = commands.add_parser("runs", help="list runs, with their progress and best scores")
    runs.add_argument("folder", metavar="FOLDER", type=Path, nargs="?", help="(default: runs)")
    runs.set_defaults(run=_runs)

    compare = commands.add_parser("compare", help="show how runs differ, and plot their curves")
    compare.add_argument(
        "runs", metavar="RUN", type=Path, nargs="+", help="a run, or a folder of runs"
    )
    compare.add_argument(
        *("-o", "--out"),
        type=Path,
        default=Path("runs", "compare.png"),
        help="the plot (default: %(default)s)",
    )
    compare.set_defaults(run=_compare)

    check = commands.add_parser(
        "check",
        help="test whether a training script keeps the promises",
        description="Train a few steps in temporary folders: straight through, killed and resumed, "
        "on two processes, and with --plain. The status is 1 if a promise is broken.",
    )
    check.add_argument(
        "--steps", type=int, default=DEFAULT_STEPS, help="for each launch (default: %(default)s)"
    )
    check.add_argument("script", metavar="SCRIPT", help="a Python file that trains inside a Run")
    check.add_argument("flags", metavar="FLAG", nargs=argparse.REMAINDER, help="the script's flags")
    check.set_defaults(run=_check)

    with exit_on_user_error():
        arguments = parser.parse_args(sys.argv[1:] if argv is None else argv)
        arguments.run(arguments)


if __name__ == "__main__":
    main()

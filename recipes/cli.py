"""The `steadyloop` command: use, serve and export models, compare runs, and check scripts.

Each domain's `commands.py` adds its own sub-commands, and imports no torch until one of them runs.
"""

import argparse
import pkgutil
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from recipes.inpainting.commands import add_generator_flag
from recipes.rl.commands import add_encoder_flag
from recipes.serve import server
from toolkit import UserError, exit_on_user_error, files, logger, require
from toolkit.check import DEFAULT_STEPS, check_script
from toolkit.config import MODEL_HELP, Parser
from toolkit.logs import describe_runs

# Each recipe whose models can be used has a domain, which is a package under `recipes`.
_DOMAINS = {"ftr": "inpainting", "tracker": "tracking", "policy": "rl", "segmentation": "volumes"}
# These flags of `export` and `serve` apply only to the models of one domain, or of none.
_DOMAIN_OF_FLAG = {
    "generator_factory": "inpainting",
    "env": "rl",
    "network.encoder": "rl",
    "config": "volumes",
    "keep": None,
}
_PLOT = Path("runs", "compare.png")


def _find_model(arguments: argparse.Namespace) -> tuple[Any, str | None, dict[str, Any]]:
    """Return the model that the command names, any domain of it, and the flags for that domain."""
    from toolkit.checkpoint import find_model

    model = find_model(arguments.model)
    domain = _domain_of_original(model) if isinstance(model, Path) else _DOMAINS.get(model.recipe)
    if isinstance(model, Path) and not domain:
        raise UserError(f"{arguments.model} is not a model that can be exported or served")
    options = {name: value for name in _DOMAIN_OF_FLAG if (value := vars(arguments).get(name))}
    for name in options:
        refusal = f"{arguments.model} is a model that takes no --{name.replace('_', '.')}"
        require(_DOMAIN_OF_FLAG[name] == domain, refusal)
    return model, domain, options


def _domain_of_original(path: Path) -> str | None:
    """Return the domain that reads an original project's checkpoint. None reads AllenAct's."""
    from toolkit.checkpoint import read_weights_file

    for domain in ("inpainting", "tracking", "volumes"):
        # Another domain's file may be refused, and so may a domain whose extra is not installed.
        with suppress(UserError):
            if pkgutil.resolve_name(f"recipes.{domain}.loading:is_original_checkpoint")(path):
                return domain
    if path.is_file():
        read_weights_file(path)  # If it is damaged, this says how.
    return None


def _serve(arguments: argparse.Namespace) -> None:
    server.check(arguments.host, arguments.port)
    from toolkit.performance import keep_freed_memory

    keep_freed_memory()
    model, domain, options = _find_model(arguments)
    if not domain:
        raise UserError(f"{arguments.model} is a model of {model.recipe}, which has no page")
    server.serve(arguments.model, domain, arguments.host, arguments.port, **options)


def _export(arguments: argparse.Namespace) -> None:
    from toolkit.checkpoint import export_run

    model, domain, options = _find_model(arguments)
    export = pkgutil.resolve_name(f"recipes.{domain}.export:export") if domain else export_run
    export(model, arguments.out, *options.values(), overwrite=arguments.overwrite)
    logger.info(f"wrote {arguments.out}")


def _compare(arguments: argparse.Namespace) -> None:
    from toolkit.logs import compare_runs

    overwrite = arguments.overwrite or not arguments.out  # The default plot is this command's own.
    print(compare_runs(arguments.runs, arguments.out or _PLOT, overwrite=overwrite))


def _runs(arguments: argparse.Namespace) -> None:
    folder = arguments.folder or Path("runs")
    is_new = arguments.folder is None and not folder.exists()
    print("there are no runs here yet" if is_new else describe_runs(folder))


def _check(arguments: argparse.Namespace) -> None:
    if not check_script(arguments.script, arguments.flags, arguments.steps, arguments.resume_with):
        sys.exit(1)


def _resume_flags_first(words: list[str]) -> list[str]:
    """Let `--resume_with` stand after the script too, and let its value look like a flag."""
    for place, word in enumerate(words):
        if word.partition("=")[0] == "--resume_with":
            end = place + (1 if "=" in word else 2)
            return ["=".join(words[place:end]), *words[:place], *words[end:]]
    return words


def build_parser() -> Parser:
    """Return the parser of all commands. Each sets `run` to the function that carries it out."""
    parser = Parser(prog="steadyloop", description="Use models, compare runs, and check scripts.")
    commands, path = parser.add_subparsers(required=True, metavar="COMMAND"), files.user_path
    for domain in _DOMAINS.values():
        pkgutil.resolve_name(f"recipes.{domain}.commands:add_commands")(commands)

    serve = commands.add_parser("serve", help="try a model on a local web page")
    serve.add_argument("--host", default="127.0.0.1", help="(default: 127.0.0.1, this machine)")
    serve.add_argument("--port", type=int, help="(default: the first free one from 7860)")
    serve.add_argument("--env", help="a policy's environment, as for `play`")
    serve.add_argument("-c", "--config", help="an original segmenter's settings, as for `segment`")
    serve.set_defaults(run=_serve)

    export = commands.add_parser("export", help="write a model folder or an ONNX file")
    export.add_argument("-o", "--out", type=path, required=True, help="a new folder, or NAME.onnx")
    export.add_argument("--overwrite", action="store_true", help="replace an earlier export")
    export.add_argument(
        "--keep",
        metavar="KEY",
        action="append",
        help="for your own recipe: a text setting that is not private; repeat it for more",
    )
    export.set_defaults(run=_export)

    for command in (serve, export):
        command.add_argument("model", metavar="MODEL", help=MODEL_HELP)
        add_generator_flag(command)
        add_encoder_flag(command)

    runs = commands.add_parser("runs", help="list runs, with their progress and best scores")
    runs.add_argument("folder", metavar="FOLDER", type=path, nargs="?", help="(default: runs)")
    runs.set_defaults(run=_runs)

    compare = commands.add_parser("compare", help="show how runs differ, and plot their curves")
    add = compare.add_argument
    add("runs", metavar="RUN", type=path, nargs="+", help="a run, or a folder of runs")
    add("-o", "--out", type=path, help=f"the plot (default: {_PLOT}, redrawn each time)")
    add("--overwrite", action="store_true", help="replace the file that -o names")
    compare.set_defaults(run=_compare)

    check = commands.add_parser(
        "check",
        help="test whether a training script keeps the promises",
        description="Train in temporary folders: straight through, killed and resumed and, with a "
        "Run, on two processes and with --plain. The status is 1 if a promise is broken.",
    )
    add, parse = check.add_argument, check.parse_known_args
    check.parse_known_args = lambda words, space: parse(_resume_flags_first(words), space)  # type: ignore[method-assign,assignment,misc]
    add("--steps", type=int, default=DEFAULT_STEPS, help="for each launch (default: %(default)s)")
    add("--resume_with", metavar='"FLAGS"', type=shlex.split, default=(), help="added after a kill")
    add("script", metavar="SCRIPT", help="a Python file that trains with a torch optimiser")
    add("flags", metavar="FLAG", nargs=argparse.REMAINDER, help="its own; {dir} is a fresh folder")
    check.set_defaults(run=_check)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command that `argv` gives, which by default is the program's command line."""
    with exit_on_user_error():
        arguments = build_parser().parse_args(argv)
        arguments.run(arguments)


if __name__ == "__main__":
    main()

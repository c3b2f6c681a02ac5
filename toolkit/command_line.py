"""A recipe's flags: one for each setting, over its config file, over its saved config."""

import argparse
import dataclasses
import sys
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import docstring_parser
import psutil

from toolkit import run_folder, settings
from toolkit.checkpoints import expand, manifest_of
from toolkit.config import Config, layer, preset_names, saved_config
from toolkit.errors import UserError, exit_on_user_error, require
from toolkit.stopping import time_limit_from

_SHORT_FLAGS = {"config": "-c", "job_name": "-n", "mode": "-m", "resume": "-r", "seed": "-s"}
MODEL_HELP = "a run, a checkpoint, an exported folder, a Hub id or the original project's file"


class Parser(argparse.ArgumentParser):
    """Takes no abbreviations, and reports a mistake as every other one is reported."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "allow_abbrev": False})

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


def launch(
    train: Callable[[Config], object], kind: type[Config], argv: Sequence[str] | None = None
) -> None:
    """A recipe's `main`: read the command line, and call `train` with the config."""
    with exit_on_user_error(), time_limit_from(psutil.Process().create_time()):
        given, flags = split_launch_flags(sys.argv[1:] if argv is None else argv)
        config = parse_config(kind, flags)
        use_launch_flags(given, flags)
        train(config)


def help_if_asked(kind: type[Config]) -> None:
    """Answer `--help`, and exit. A recipe calls it before its slow imports."""
    if {"-h", "--help"} & set(sys.argv[1:]):
        parse_flags(kind, ["--help"])


def split_launch_flags(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = Parser(add_help=False)
    add_launch_flags(parser)
    return parser.parse_known_args(argv)


def add_launch_flags(parser: Parser) -> None:
    """These choose the processes, so they are no part of a config."""
    group = parser.add_argument_group("launching")
    group.add_argument(
        "-g",
        "--gpu",
        nargs="+",
        metavar="ID",
        help="Run a process on each of these GPUs, or `cpu`.",
    )
    group.add_argument(
        *("-d", "--dist"),
        nargs="?",
        const="",
        metavar="N",
        help="Run N processes. By default one for each GPU, or two on a CPU.",
    )
    group.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)


def use_launch_flags(given: argparse.Namespace, flags: Sequence[str]) -> None:
    """May replace this process with a launch, which gets the other `flags`."""
    if given.gpu or given.dist is not None:
        from toolkit.launching import use_shorthands

        use_shorthands(given.gpu and ",".join(given.gpu), given.dist, flags)


def parse_config(kind: type[Config], argv: Sequence[str] | None = None) -> Config:
    """The config that a command line asks for. An existing run supplies what it leaves out."""
    flags = parse_flags(kind, sys.argv[1:] if argv is None else argv)
    source = flags.pop("config", None)
    config = layer(kind(), source, flags)
    origin = config.folder
    if config.resume:
        checkpoint = expand(config.resume)[-1]
        owner = run_folder.owner(checkpoint)
        if owner and not (config.path or config.job_name):
            flags["path"] = str(origin := owner)
        elif not run_folder.recipe_of(origin) or (
            config.mode == "test" and owner != origin.absolute()
        ):
            origin = checkpoint
    recipe = run_folder.recipe_of(origin) or (manifest_of(origin) or {}).get("recipe")
    if recipe:
        require(
            recipe == kind.recipe, f"{origin} belongs to the {recipe} recipe, not {kind.recipe}"
        )
        # The same preset again adds nothing, and would undo the first launch's flags.
        same_preset = source in preset_names(kind) and source == run_folder.preset_of(origin)
        flags.setdefault("path", str(config.folder))
        config = layer(saved_config(kind, origin), None if same_preset else source, flags)
    settings.check(config)
    return config


def parse_flags(kind: type[Config], argv: Sequence[str]) -> dict[str, Any]:
    """The flags that were given, by dotted key, as text."""
    presets = ", ".join(preset_names(kind))
    parser = Parser(
        description=kind.__doc__,
        epilog=f"presets: {presets}" if presets else None,
        usage="%(prog)s [-c PRESET|FILE] [--KEY VALUE ...]",
        argument_default=argparse.SUPPRESS,
    )
    add_launch_flags(parser)
    known = {"--gpu", "--dist", "--local_rank", "--local-rank"}
    for key, hint, default, meaning in _leaves(kind()):
        known.add(f"--{key}")
        shown = "" if default in (None, [], {}) else f" (default: {default})"
        choices = typing.get_args(hint) if typing.get_origin(hint) is typing.Literal else ()
        is_switch = hint in (bool, bool | None)
        options: dict[str, Any] = {"nargs": "?", "const": "true"} if is_switch else {}
        parser.add_argument(
            *filter(None, [_SHORT_FLAGS.get(key), f"--{key}"]),
            dest=key,
            metavar="false" if is_switch else "|".join(map(str, choices)) or "X",
            help=(meaning + shown).replace("%", "%%"),
            **options,
        )
    # Entries of dict settings have names of the user's choice. Typos fail later, with a hint.
    for flag in dict.fromkeys(word.partition("=")[0] for word in argv):
        if flag.startswith("--") and flag not in (*known, "--", "--help"):
            parser.add_argument(
                flag, dest=flag[2:], nargs="?", const="true", help=argparse.SUPPRESS
            )
    return vars(parser.parse_args(argv))


def _leaves(group: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any, str]]:
    hints = typing.get_type_hints(type(group))
    meanings = {
        parameter.arg_name: parameter.description
        for kind in reversed(type(group).__mro__[:-1])
        for parameter in docstring_parser.parse_from_object(kind).params
        if parameter.description
    }
    for field in dataclasses.fields(group):
        value = getattr(group, field.name)
        if dataclasses.is_dataclass(value):
            yield from _leaves(value, f"{prefix}{field.name}.")
        else:
            default = settings.as_plain(value)
            yield prefix + field.name, hints[field.name], default, meanings.get(field.name, "")

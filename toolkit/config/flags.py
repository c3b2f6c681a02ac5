"""A recipe's flags: one for each setting, and those that choose the processes."""

import argparse
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jsonargparse

from toolkit.config import settings
from toolkit.config.loading import preset_names
from toolkit.config.run_config import RunConfig
from toolkit.errors import UserError, require
from toolkit.files import digest

_SHORT_FLAGS = {"config": "-c", "job_name": "-n", "mode": "-m", "resume": "-r", "seed": "-s"}
MODEL_HELP = "a run, a checkpoint, an exported folder, a Hub id or the original project's file"
_LONGEST_NAME = 120


class Parser(argparse.ArgumentParser):
    """An `ArgumentParser` that takes no abbreviations, and raises `UserError` for a mistake."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "allow_abbrev": False})

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


def add_launch_flags(parser: Parser) -> None:
    """Add `-g` and `-d` to `parser`. They choose the processes, so they are no part of a config."""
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


def parse_flags(kind: type[RunConfig], argv: Sequence[str]) -> dict[str, Any]:
    """Return the flags that were given, as text by dotted key. `--help` prints and exits.

    Args:
        kind: The recipe's config class.
        argv: The command line, without the program's name.
    """
    if {"-h", "--help"} & set(argv):
        _help_parser(kind).parse_args(["--help"])
    # Any flag is taken, since `translate` may know it. A typo fails later, with a hint.
    parser = Parser(argument_default=argparse.SUPPRESS)
    flags = [word.partition("=")[0] for word in argv if word.startswith("--") and word != "--"]
    for key in dict.fromkeys([*_SHORT_FLAGS, *(flag[2:] for flag in flags)]):
        parser.add_argument(*_flags_for(key), dest=key, nargs="?", const=settings.BARE_FLAG)
    values = vars(parser.parse_args(argv))
    for key in _SHORT_FLAGS:
        require(values.get(key) is not settings.BARE_FLAG, f"--{key} needs a value (see --help)")
    return values


def _flags_for(key: str) -> list[str]:
    return [_SHORT_FLAGS[key], f"--{key}"] if key in _SHORT_FLAGS else [f"--{key}"]


def _help_parser(kind: type[RunConfig]) -> Parser:
    """Build a parser that lists each setting with its default and its docstring."""
    jsonargparse.set_parsing_settings(docstring_parse_attribute_docstrings=True)
    described = jsonargparse.ArgumentParser()
    described.add_class_arguments(kind)
    presets = ", ".join(preset_names(kind))
    parser = Parser(
        description=kind.__doc__,
        epilog=f"presets: {presets}" if presets else None,
        usage="%(prog)s [-c PRESET|FILE] [--KEY VALUE ...]",
        conflict_handler="resolve",
    )
    add_launch_flags(parser)
    parser.add_argument(
        "--sweep",
        metavar="KEY=A,B,C",
        help="Train a run for each value, and compare them. Several give every combination.",
    )
    leaves = dict(described.get_defaults().items())
    for action in (action for action in described._actions if action.dest in leaves):
        key, default = action.dest, settings.as_plain(leaves[action.dest])
        names = [*(short for short, target in kind.key_aliases.items() if target == key), key]
        meaning = " ".join((action.help or "").split())
        shown = "" if default in (None, [], {}) else f" (default: {default})"
        choices = str(action.metavar or "X").strip("{}").replace(",", "|")
        is_switch = choices.startswith("true|false")
        placeholder = choices if "|" in choices and "[" not in choices else "X"
        parser.add_argument(
            *(flag for name in names for flag in _flags_for(name)),
            nargs="?" if is_switch else None,
            metavar="false" if is_switch else placeholder,
            help=(meaning + shown).replace("%", "%%"),
        )
    return parser


def split_sweeps(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split `argv` into the value of each `--sweep`, and all the other flags."""
    parser = Parser(add_help=False)
    parser.add_argument("--sweep", action="append", default=[])
    parsed, flags = parser.parse_known_args(argv)
    return parsed.sweep, flags


def parse_sweeps(sweeps: Sequence[str]) -> list[dict[str, str]]:
    """Return every combination of the values in `sweeps`.

    A comma inside brackets belongs to a list.
    """
    choices = {}
    for sweep in sweeps:
        key, _, text = (part.strip() for part in sweep.partition("="))
        values = [value.strip() for value in re.split(r",(?![^\[]*\])", text)]
        require(key and all(values), f"--sweep needs KEY=A,B,C, not {sweep!r}")
        require(key not in choices, f"--sweep names {key} twice")
        choices[key] = dict.fromkeys(values)
    combinations = itertools.product(*choices.values())
    return [dict(zip(choices, values, strict=True)) for values in combinations]


def folder_name(setting: Mapping[str, str]) -> str:
    """Name a sweep's run, as in `lr=0.01,seed=2`.

    A name that had to be altered gets a hash, to stay distinct.
    """
    name = ",".join(f"{key}={value}" for key, value in setting.items())
    safe = re.sub(r"[^\w.,=+-]+", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
    return name if safe == name else f"{safe}-{digest([name])[:6]}"

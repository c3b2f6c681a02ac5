"""`--sweep KEY=A,B,C`: the settings that it stands for, and a folder name for each."""

import itertools
import re
from collections.abc import Mapping, Sequence

from toolkit.config.flags import Parser
from toolkit.errors import require
from toolkit.files import digest

_LONGEST_NAME = 120


def split_sweeps(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split `argv` into the value of each `--sweep`, and all the other flags."""
    parser = Parser(add_help=False)
    parser.add_argument("--sweep", action="append", default=[])
    parsed, flags = parser.parse_known_args(argv)
    return parsed.sweep, flags


def parse_sweeps(sweeps: Sequence[str]) -> list[dict[str, str]]:
    """Every combination of the values in `sweeps`. A comma inside brackets belongs to a list."""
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
    """Such as `lr=0.01,seed=2`. A name that had to be altered gets a hash, to stay distinct."""
    name = ",".join(f"{key}={value}" for key, value in setting.items())
    safe = re.sub(r"[^\w.,=+-]+", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
    return name if safe == name else f"{safe}-{digest([name])[:6]}"

"""The variables of a running loop. Those that differ between two launches point to the cause."""

import inspect
import sys
import sysconfig
from collections.abc import Iterator
from itertools import islice
from types import ModuleType
from typing import Any

from torch import nn

from toolkit.check.values import leaves, summarise
from toolkit.config.run_config import RunConfig
from toolkit.ema import unwrapped
from toolkit.run import Run

_DEEPEST, _MOST_LEAVES = 3, 2000
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def loop_variables() -> dict[str, int]:
    """A checksum for each number or array in the user's frames that hold a `Run`."""
    variables: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        holds_run = any(isinstance(value, Run) for value in frame.f_locals.values())
        if holds_run and not _is_library(frame.f_globals.get("__name__", "")):
            variables |= {**frame.f_globals, **frame.f_locals}
    variables = {name: value for name, value in variables.items() if not name.startswith("__")}
    # A variable that is still empty, or None, must show as assigned too.
    return dict.fromkeys(variables, 0) | {
        name: summarise(leaf).checksum
        for variable, value in variables.items()
        for name, leaf in islice(_contents(value, variable, _DEEPEST), _MOST_LEAVES)
        if not isinstance(leaf, str)  # Text is mostly paths, which differ between launches.
    }


def _contents(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, type | ModuleType | RunConfig) or inspect.isroutine(value):
        return
    if isinstance(value, nn.Module):
        value = unwrapped(value)
        yield f"{name}.training", sum(module.training for module in value.modules())
        yield from leaves({**dict(value.named_buffers()), **dict(value.named_parameters())}, name)
        for path, module in value.named_modules(prefix=name):
            if not _is_library(type(module).__module__):
                public = {key: item for key, item in vars(module).items() if key[0] != "_"}
                yield from leaves(public, path)
    elif not _is_library(type(value).__module__):
        for key, item in getattr(value, "__dict__", {}).items() if depth else ():
            yield from _contents(item, f"{name}.{key}", depth - 1)
    elif hasattr(type(value), "state_dict"):
        yield from leaves(value.state_dict(), name)
    else:
        yield from leaves(value, name)


def _is_library(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    return file is None or file.startswith(_LIBRARIES) or module.partition(".")[0] == "toolkit"

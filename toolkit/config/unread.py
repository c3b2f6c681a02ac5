"""Noticing a setting that was given, but that the recipe never looks at."""

import sys
from typing import Any

from toolkit.errors import require

DATA_KEYS = ("data", "val_data", "test_data", "group_by")
# These copy, compare and save every setting, whether or not the recipe uses it.
_BOOKKEEPERS = ("dataclasses", "copy", "toolkit")
_read: set[tuple[type, str, str]] = set()


class _Watched:
    """A field that notes being read. A subclass that declares the field again replaces it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __set__(self, config: Any, value: Any) -> None:
        vars(config)[self._name] = value

    def __get__(self, config: Any, _: type) -> Any:
        if config is None:
            return None
        frame = sys._getframe(1)
        module = frame.f_globals.get("__name__", "")
        is_bookkeeping = module.partition(".")[0] in _BOOKKEEPERS
        is_generated = frame.f_code.co_name in ("__eq__", "__repr__")
        if module.startswith("toolkit.data") or not (is_bookkeeping or is_generated):
            note_read(config, self._name)
        return vars(config)[self._name]


def _key(config: Any, name: str) -> tuple[type, str, str]:
    """Identify a value across the copies that are made of a config."""
    return type(config), name, str(vars(config)[name])


def note_read(config: Any, name: str) -> None:
    _read.add(_key(config, name))


def watch(kind: type, *names: str) -> None:
    """Watch the fields `names`, whose default is None, of the dataclass `kind`."""
    for name in names:
        setattr(kind, name, _Watched(name))


def require_read(config: Any, *names: str, advice: str = "") -> None:
    """Refuse any of the settings `names` that has a value which the recipe has not read."""
    for name in names:
        value = vars(config)[name]
        declaration = next(vars(kind)[name] for kind in type(config).__mro__ if name in vars(kind))
        require(
            not (value and isinstance(declaration, _Watched)) or _key(config, name) in _read,
            f"--{name} {value} would have no effect, because this recipe does not use it{advice}",
        )

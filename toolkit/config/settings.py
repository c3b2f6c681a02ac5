"""Nested dataclasses as typed settings with dotted keys."""

import dataclasses
import difflib
import math
import re
import reprlib
import typing
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import jsonargparse

from toolkit.config.yaml_text import parse_yaml
from toolkit.errors import UserError, require
from toolkit.files import read_text

T = TypeVar("T")
MAX_YAML_BYTES = 1 << 20
BARE_FLAG = type("BareFlag", (str,), {})("true")
"""The value of a flag that is given without one, which only a switch accepts."""
_SHORT = reprlib.Repr()
_SHORT.maxstring = 80
_NULLS = (None, "", "~", "null", "Null", "NULL")


def read_yaml(path: Path) -> dict[str, Any]:
    """Read the YAML mapping at `path`, with every scalar as text. Tags are never acted on."""
    return parse_mapping(read_text(path, MAX_YAML_BYTES), path)


def parse_mapping(text: str, path: Path) -> dict[str, Any]:
    """Parse `text`, the content of the YAML file `path`."""
    values = parse_yaml(text, str(path)) or {}
    require(isinstance(values, dict), f"{path} must hold `key: value` lines")
    return values


def as_plain(settings: Any) -> Any:
    """Convert a dataclass, or any part of one, to dicts, lists and scalars."""
    if dataclasses.is_dataclass(settings):
        settings = {f.name: getattr(settings, f.name) for f in dataclasses.fields(settings)}
    if isinstance(settings, dict):
        return {key: as_plain(value) for key, value in settings.items()}
    if isinstance(settings, list | tuple):
        return [as_plain(value) for value in settings]
    return str(settings) if isinstance(settings, Path) else settings


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the `(dotted key, value)` pairs of the nested `values`, each key after `prefix`."""
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def override(settings: T, values: Mapping[str, Any], unknown: list[str] | None = None) -> T:
    """Lay `values` over a copy of the dataclass `settings`. Keys may be nested or dotted.

    In a `dict[str, ...]` field a dotted key changes one entry, and a mapping says which entries
    there are. An unknown key is a `UserError`, unless there is a list `unknown` to receive it.
    """
    return _override(settings, type(settings), values, "", unknown)


class _UnknownSetting(UserError):
    pass


def _override(current: Any, hint: Any, value: Any, key: str, unknown: list[str] | None) -> Any:
    if dataclasses.is_dataclass(hint) and not isinstance(value, hint):  # type: ignore[arg-type]
        require(
            isinstance(value, Mapping) or value == "",
            f"{key} is a group of settings; name one of them, as in {key}.KEY",
        )
        current = current or hint()  # type: ignore[operator]
        for name, item in (value or {}).items():
            try:
                current = _set(current, hint, name, item, key, unknown)
            except _UnknownSetting:
                if unknown is None:
                    raise
                unknown.append(f"{key}.{name}".lstrip("."))
        return current
    if typing.get_origin(hint) is dict:
        entries = _inline(value, "{") if isinstance(value, str) else value
        require(isinstance(entries, Mapping), f"{key} must be a mapping, not {value!r}")
        entry_hint = typing.get_args(hint)[1]
        return {
            name: _override((current or {}).get(name), entry_hint, item, f"{key}.{name}", unknown)
            for name, item in entries.items()
        }
    if typing.get_origin(hint) is list:
        items = (_inline(value, "[") or []) if isinstance(value, str) else value
        items = items if isinstance(items, list | tuple) else [items]
        return [_override(None, typing.get_args(hint)[0], item, key, unknown) for item in items]
    return value if dataclasses.is_dataclass(value) else parse_value(hint, value, key)


def _inline(text: str, bracket: str) -> Any:
    """Parse a list or mapping typed on one line, as `[a, b]` or `{a: 1}`.

    Other text stays as it is.
    """
    try:
        return parse_yaml(text, "the value") if text.startswith(bracket) else text
    except UserError:
        return text


def _set(
    current: Any, hint: Any, dotted: str, value: Any, parent: str, unknown: list[str] | None
) -> Any:
    """Set one dotted key inside a dataclass or a dict."""
    name, _, rest = dotted.partition(".")
    prefix = f"{parent}." if parent else ""
    if typing.get_origin(hint) is dict:
        inner, inner_hint = current.get(name), typing.get_args(hint)[1]
    else:
        name, _, rest = _resolve(hint, dotted, prefix).partition(".")
        inner, inner_hint = getattr(current, name), _hints(hint)[name]
    if rest:
        inner = _set(_group(inner, inner_hint), inner_hint, rest, value, prefix + name, unknown)
    else:
        inner = _override(inner, inner_hint, value, prefix + name, unknown)
    if isinstance(current, dict):
        return {**current, name: inner}
    return dataclasses.replace(current, **{name: inner})


def _group(current: Any, hint: Any) -> Any:
    is_group = dataclasses.is_dataclass(hint) or typing.get_origin(hint) is dict
    return hint() if current is None and is_group else current


def _resolve(hint: Any, dotted: str, prefix: str) -> str:
    """Spell the first part of a dotted key as the field of `hint` that it stands for."""
    names = [f.name for f in dataclasses.fields(hint)] if dataclasses.is_dataclass(hint) else []
    spelled, dot, rest = dotted.partition(".")
    name = re.sub(r"[- ]", "_", spelled.strip().lower())
    target = name if name in names else getattr(hint, "key_aliases", {}).get(name, name)
    if target.partition(".")[0] in names:
        return target + dot + rest
    close = difflib.get_close_matches(name, names, n=1)
    advice = f"did you mean {prefix}{close[0]}?" if close else "--help lists the known ones"
    raise _UnknownSetting(f"unknown setting {prefix}{dotted}; {advice}")


def parse_value(hint: Any, value: Any, key: str) -> Any:
    """Read a setting's value as its type, or raise a `UserError` that says what it should be.

    Args:
        hint: The type, such as `int | None` or `tuple[float, float]`.
        value: Text as a user typed it, or a plain value.
        key: What the error calls the setting.
    """
    options = typing.get_args(hint) or (hint,)
    require(value is not BARE_FLAG or bool in options, f"--{key} needs a value (see --help)")
    value = as_plain(value)
    if value in _NULLS and type(None) in options:
        return None
    if isinstance(value, str):
        if hint in (str, str | None):
            return value  # jsonargparse would read it as YAML, in which `#1 photos` is a comment.
        if hint in (Path, Path | None):
            return Path(value)
        if typing.get_origin(hint) is typing.Literal:
            value = next((item for item in options if str(item).lower() == value.lower()), value)
        elif int in options and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d", value):
            value = int(float(value)) if float(value).is_integer() else value
    with suppress(Exception):  # Its YAML reader fails in any way on text such as `!!int`.
        parsed = _parse_text(hint, value) if isinstance(value, str) else _parse(hint, value)
        is_finite = not isinstance(parsed, float) or math.isfinite(parsed)
        is_lost = parsed is None and (str in options or type(None) not in options)
        if is_finite and not is_lost:
            return parsed
    if isinstance(value, str) and str in options:
        return value
    raise UserError(f"{key} must be {_describe(hint)}, not {_SHORT.repr(value)}")


@cache
def _parser(hint: Any) -> jsonargparse.ArgumentParser:
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=hint)
    return parser


def _parse(hint: Any, value: Any) -> Any:
    return _parser(hint).parse_object({"value": value}, defaults=False).value


@cache  # jsonargparse is slow, and most values are read many times.
def _parse_text(hint: Any, text: str) -> Any:
    if re.search(r"[\[{*]|[-?:]\s", text):
        parse_yaml(text, "the value")  # jsonargparse reads it as YAML too, but with no limits.
    return _parse(hint, text)


@cache
def _hints(group: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(group)
    if getattr(group, "epochs_set_length", False):
        hints["epochs"] |= None  # `steps` clears it, even where a subclass has given it a default.
    return hints


def _describe(hint: Any) -> str:
    """Describe a type in a user's words."""
    words = {
        bool: "true or false",
        int: "a whole number",
        float: "a number",
        str: "text",
        type(None): "null",
    }
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        return "one of " + ", ".join(map(str, parts))
    if origin is tuple:
        return "[" + ", ".join("..." if part is ... else _describe(part) for part in parts) + "]"
    if origin in (list, dict):
        return "a list" if origin is list else "a mapping"
    return " or ".join(map(_describe, parts)) if parts else words.get(hint, str(hint))


def check_settings(settings: Any, prefix: str = "") -> None:
    """Call `check()` on `settings` and on each nested group. Errors start with `prefix`."""
    if dataclasses.is_dataclass(settings):
        try:
            getattr(settings, "check", lambda: None)()
        except UserError as error:
            raise UserError(f"{prefix}{error}") from None
        settings = vars(settings)
    if isinstance(settings, list):
        settings = dict(enumerate(settings))
    if isinstance(settings, dict):
        for name, value in settings.items():
            check_settings(value, f"{prefix}{name}.")


def check_at_least(minimum: float, settings: Any, *names: str) -> None:
    """Require the fields `names` of `settings` to be at least `minimum`, or unset."""
    for name in names:
        value = getattr(settings, name)
        if value is not None and value < minimum:
            raise UserError(f"{name} must be at least {minimum}, not {value}")


def check_fractions(settings: Any, *names: str) -> None:
    """Require the fields `names` of `settings` to lie between 0 and 1."""
    for name in names:
        value = getattr(settings, name)
        require(0 <= value <= 1, f"{name} must be between 0 and 1, not {value}")

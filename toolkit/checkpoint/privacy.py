"""Which settings an export may hold.

Numbers, switches and fixed choices are public. Any other text may name a folder, a person or a
project, so it is left out unless it is allowed by name. A new setting is therefore private.
"""

import dataclasses
import json
import re
import typing
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from toolkit.config import settings
from toolkit.config.run_config import RunConfig
from toolkit.console import logger

_NOT_TEXT = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?(e[-+]\d+)?|true|false|null")


def text_settings(group: Any, prefix: str = "") -> list[str]:
    """List the dotted keys of a config's settings that hold free text, even as a mapping's key."""
    found, hints = [], typing.get_type_hints(type(group))
    for field in dataclasses.fields(group):
        value = getattr(group, field.name)
        if dataclasses.is_dataclass(value):
            found += text_settings(value, f"{prefix}{field.name}.")
        elif set(_texts(settings.as_plain(value))) - _choices(hints[field.name]):
            found.append(prefix + field.name)
    return found


def stored_text_settings(values: Mapping[str, Any]) -> list[str]:
    """List them for a stored config whose class is unknown, so that a choice counts as text."""
    return [
        key
        for key, value in settings.flatten(values)
        if any(_texts(value)) or not key.replace(".", "_").isidentifier()
    ]


def with_numbers(value: Any) -> Any:
    """Turn the text that `read_yaml` gives back into numbers, switches and nulls."""
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_numbers(item) for item in value]
    return json.loads(value) if isinstance(value, str) and _NOT_TEXT.fullmatch(value) else value


def public_settings(
    values: Mapping[str, Any], text: Collection[str], keep: Collection[str]
) -> dict[str, Any]:
    """Return `values` without the keys in `text`, but for those under `keep`, and say which."""
    # A shared setting gets its default, since a stored config is known by having those keys.
    defaults, kept, left_out = settings.as_plain(RunConfig()), [], []

    def public(group: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in group.items():
            key = prefix + name
            if key not in text or value == defaults.get(key):
                is_group = isinstance(value, dict)
                yield name, dict(public(value, f"{key}.")) if is_group else value
            elif any(f"{key}.".startswith(f"{allowed}.") for allowed in keep):
                kept.append(f"  {key}: {value}")
                yield name, value
            else:
                left_out.append(key)
                if key in defaults:
                    yield name, defaults[key]

    result = dict(public(values, ""))
    if left_out:
        logger.info(f"left out, as they may be private: {', '.join(left_out)}")
    if kept:
        logger.info("\n".join(["kept, so read them before you share the model:", *kept]))
    return result


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts(item)
    elif not isinstance(value, int | float | None):
        yield str(value)


def _choices(hint: Any) -> set[Any]:
    parts = typing.get_args(hint)
    if typing.get_origin(hint) is typing.Literal:
        return set(parts)
    return set().union(*map(_choices, parts))

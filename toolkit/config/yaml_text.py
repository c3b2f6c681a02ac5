"""YAML as containers of text, within limits that keep a small file from becoming a large job."""

from typing import Any

import yaml

from toolkit.errors import UserError, require

MAX_VALUES = 100_000
MAX_DEPTH = 32


class _TextLoader(yaml.CBaseLoader):
    """A loader that leaves scalars as text, so that `no` and `1e-4` reach their setting intact."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        values: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key, value = key_node.value, self.construct_object(value_node, deep=True)
            if not isinstance(key, str):
                raise yaml.YAMLError(f"the key in line {key_node.start_mark.line + 1} is not text")
            if key in values:
                raise yaml.YAMLError(f"the key {key} is given twice")
            if key != "<<" or key_node.style:
                values[key] = value
                continue
            for parent in value if isinstance(value, list) else [value]:
                if not isinstance(parent, dict):
                    raise yaml.YAMLError("`<<:` takes a mapping, or a list of them")
                merged = parent | merged  # The earlier of two parents wins.
        return merged | values


def parse_yaml(text: str, name: str) -> Any:
    """Parse `text` into dicts, lists and strings.

    Any problem is a `UserError` that calls it `name`.
    """
    try:
        _check_size(text, name)
        return yaml.load(text, _TextLoader)
    except (yaml.YAMLError, UnicodeError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise UserError(f"{name} is not valid YAML: {cause}") from None


def _check_size(text: str, name: str) -> None:
    """Count each alias as all that it stands for, from the parser's events: nothing is built."""
    count, deepest = 0, 0
    anchors: dict[str | None, tuple[int, int]] = {}  # The size and the height of each.
    enclosing: list[tuple[str | None, int, int]] = []  # Each anchor, count and depth so far.
    for event in yaml.parse(text, yaml.CBaseLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            enclosing.append((event.anchor, count, deepest))
            count, deepest = count + 1, len(enclosing)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, count_before, deepest_before = enclosing.pop()
            anchors[anchor] = count - count_before, deepest - len(enclosing)
            deepest = max(deepest, deepest_before)
        elif isinstance(event, yaml.NodeEvent):
            is_alias = isinstance(event, yaml.AliasEvent)
            size, height = anchors.get(event.anchor, (1, 0)) if is_alias else (1, 0)
            count, deepest = count + size, max(deepest, len(enclosing) + height)
        if count > MAX_VALUES or deepest > MAX_DEPTH:
            require(deepest <= MAX_DEPTH, f"{name} is nested more than {MAX_DEPTH} levels deep")
            raise UserError(f"{name} is over the limit of {MAX_VALUES:,} keys and values")

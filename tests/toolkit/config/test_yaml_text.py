"""What users type stays text, and no text gives anything but a value or a `UserError`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from toolkit import RunConfig, Schedule, UserError, load_config
from toolkit.cli import parse_config
from toolkit.config import as_plain, parse_value
from toolkit.config.yaml_text import parse_yaml


@dataclass
class Config(RunConfig):
    place: Path | None = None
    either: int | str = 0
    pair: tuple[float, float] = (0, 1)
    names: list[str] = field(default_factory=list)
    phases: dict[str, Schedule] = field(default_factory=dict)


@pytest.mark.parametrize("text", ["#1 photos", "~old photos", "a: b", "[2024] set", "*x", "007"])
def test_what_is_typed_stays_text(text):
    keys = ("data", "path", "cache_dir", "place", "names")
    config = parse_config(Config, [f"--{key}={text}" for key in keys])
    assert (config.data, config.names) == (text, [text])
    assert config.folder == config.cache == config.place == Path(text)


@pytest.mark.parametrize("text", ["#1 photos", "a: b", "*x"])
def test_so_does_text_where_a_number_would_do(text):
    assert load_config(Config, either=text).either == text


def test_merge_keys_follow_the_standard():
    text = "a: &a {x: p, y: p}\nb: &b {y: q, z: q}\nc: {x: own, <<: [*a, *b]}\nd: {'<<': r}"
    assert parse_yaml(text, "it") == yaml.safe_load(text)
    Path("file.yml").write_text("phases:\n  a: &a {lr: 1, warmup: 2}\n  b:\n    <<: *a\n    lr: 3")
    assert load_config(Config, "file.yml").phases["b"] == Schedule(lr=3, warmup=2)


def aliases(levels, width):
    rows = (f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * width)}]" for n in range(levels))
    return "\n".join(["a0: &a0 [x]", *rows])


TOO_MUCH = {
    "aliases": (aliases(9, 9), "over the limit of 100,000"),
    "keys": ("".join(f"k{n}: 1\n" for n in range(90_000)), "over the limit of 100,000"),
    "brackets": ("a: " + "[" * 100_000, "(nested more than 32|.*nesting depth)"),
    "dashes": ("- " * 5000 + "x", "nested more than 32"),
    "chain": (aliases(100, 1), "nested more than 32"),
    "cycle": ("a: &a [*a]", "not valid YAML"),
}


@pytest.mark.parametrize("name", TOO_MUCH)
def test_yaml_past_the_limits_is_refused_in_a_file_or_a_flag(name):
    text, message = TOO_MUCH[name]
    Path("file.yml").write_text(text)
    with pytest.raises(UserError, match=rf"file\.yml is {message}"):
        load_config(Config, "file.yml")
    with pytest.raises(UserError, match="pair must be") as error:
        load_config(Config, pair=text)
    assert len(str(error.value)) < 200


PIECES = [
    *"[]{},:-?#'\"!|>%@~\\\n\t\0\ud800",
    ": ",
    "- ",
    "<<: ",
    "&a ",
    "*a",
    "!!binary ",
    "!!int ",
]
PIECES += [
    "0",
    "1e9",
    "1e999",
    "0x",
    "9" * 400,
    ".inf",
    "2020-13-45",
    "null",
    "true",
    "a",
    "lr",
    "=",
]
soup = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
HINTS = [
    int,
    float,
    bool,
    int | None,
    tuple[int, ...],
    list[str] | None,
    Literal["a", 0],
    int | str,
]


@settings(max_examples=300)
@given(st.sampled_from(HINTS), soup)
def test_any_value_gives_its_type_or_a_user_error(hint, text):
    try:
        value = parse_value(hint, text, "key")
    except UserError as error:
        assert str(error).startswith("key must be")
    else:
        assert parse_value(hint, value, "key") == value


keys = st.sampled_from(["steps", "data", "pair", "names", "phases", "phases.a.lr", "config", "a.b"])


@settings(max_examples=200)
@given(st.lists(st.tuples(keys | soup, soup), max_size=2))
def test_any_file_or_flags_give_a_config_or_a_user_error(pairs):
    text = "\n".join(f"{key}: {value}" for key, value in pairs)
    Path("file.yml").write_text(text, errors="replace")
    # A command line cannot hold these two.
    flags = [f"--{key}={value}".replace("\0", "").replace("\ud800", "") for key, value in pairs]
    for argv in (["-c", "file.yml"], flags):
        try:
            assert as_plain(parse_config(Config, argv)).keys() == as_plain(Config()).keys()
        except UserError as error:
            assert str(error)

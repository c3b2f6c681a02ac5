"""Whatever a release offered is still offered. Additions are allowed.

`interface.py` wrote the snapshots, and they are never rewritten.
"""

import dataclasses
import json
from functools import reduce

import pytest

from tests.formats.interface import HERE, ROOT, arguments, find, instances, parameters, plain
from toolkit import launch, load_config

SNAPSHOTS = {
    path.parent.name: json.loads(path.read_text()) for path in sorted(HERE.glob("*/interface.json"))
}
# For a flag's `nargs`, the others that take all that it took.
WIDER = {0: ("?", "*"), 1: ("?", "*", "+"), "?": ("*",), "+": ("*",)}


def each(section):
    return pytest.mark.parametrize(
        ("name", "released"),
        [
            pytest.param(name, released, id=f"{version} {name}")
            for version, snapshot in SNAPSHOTS.items()
            for name, released in snapshot[section].items()
        ],
    )


def broken_parameters(released, current):
    """Those for which a call that was right is no longer."""
    broken = []
    for place, (name, description) in enumerate(released.items()):
        kind, need = description.split()
        if kind.startswith("VAR_"):
            is_kept = description in current.values()
        else:
            kind_now, need_now = current.get(name, "missing required").split()
            is_kept = (
                kind_now in (kind, "POSITIONAL_OR_KEYWORD")
                and need_now in (need, "optional")
                and (kind == "KEYWORD_ONLY" or list(current).index(name) == place)
            )
        broken += [] if is_kept else [name]
    added = (name for name in current if name not in released)
    return broken + [
        name for name in added if current[name].endswith("required") and "VAR_" not in current[name]
    ]


def read(config, key):
    def part(group, name):
        return group[name] if isinstance(group, dict) else getattr(group, name)

    return reduce(part, key.split("."), config)


def holds(value, released):
    """Whether a setting has the released value. The groups in a list may have gained keys."""
    if isinstance(released, list) and released and isinstance(released[0], dict):
        pairs = zip(value, released, strict=True)
        return all(holds(read(one, key), old[key]) for one, old in pairs for key in old)
    return plain(value) == released


@pytest.mark.parametrize(
    ("current", "broken"),
    [
        (lambda a, b=0, *, c=0: None, []),
        (lambda a=0, b=0, c=0, d=0, **more: None, []),
        (lambda a, new=0, b=0, *, c=0: None, ["b"]),
        (lambda a, b, *, c=0: None, ["b"]),
        (lambda a, *, b=0, c=0: None, ["b"]),
        (lambda a, b=0, *, renamed=0: None, ["c"]),
        (lambda a, b=0, *, c=0, new: None, ["new"]),
    ],
)
def test_additions_pass_and_breaks_do_not(current, broken):
    released = parameters(lambda a, b=0, *, c=0: None)
    assert broken_parameters(released, parameters(current)) == broken


@pytest.mark.parametrize("version", SNAPSHOTS)
def test_names_and_their_parameters(version):
    examples, broken = instances(), {}
    for name, released in SNAPSHOTS[version]["names"].items():
        try:
            found = find(name, examples)
        except (AttributeError, ImportError) as error:
            broken[name] = error
            continue
        # A renamed field keeps its place. The tests of keys below pass it by its old name.
        rename = getattr(found, "current_name", str)
        released = released and {rename(key): kind for key, kind in released.items()}
        if released is not None and (changed := broken_parameters(released, parameters(found))):
            broken[name] = changed
    assert broken == {}


@each("configs")
def test_keys_are_accepted_and_readable(name, released):
    kind = find(name, {})
    choices = [(key, one) for key, options in released["choices"].items() for one in options]
    for key, value in [*released["keys"].items(), *choices]:
        assert holds(read(load_config(kind, **{key: value}), key), value), key


@each("configs")
def test_keys_are_keywords_of_the_config(name, released):
    config = load_config(find(name, {}))
    values = {key: getattr(config, key) for key in {one.split(".")[0] for one in released["keys"]}}
    assert dataclasses.replace(config, **values) == config


@each("configs")
def test_keys_are_flags(name, released):
    values = {key: value for key, value in released["keys"].items() if key != "config"}
    flags = [
        f"--{key}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in values.items()
    ]
    configs = []
    launch(configs.append, find(name, {}), flags)
    assert [key for key, value in values.items() if not holds(read(configs[0], key), value)] == []


@each("configs")
def test_presets_load(name, released):
    loaded = [load_config(find(name, {}), preset).config for preset in released["presets"]]
    assert len(set(loaded) - {None}) == len(released["presets"])


@pytest.mark.parametrize(
    ("recipe", "flags", "key", "value"),
    [
        ("ftr", "-c small", "config", "small"),
        ("ftr", "--config small", "config", "small"),
        ("ftr", "-n mine", "job_name", "mine"),
        ("ftr", "-m test", "mode", "test"),
        ("ftr", "-s 3 --local_rank 0", "seed", 3),
        ("ftr", "--lama", "lama", True),
        ("policy", "--env_kwargs.size 5", "env_kwargs.size", 5),
        ("policy", "--losses.a2c 2", "losses.a2c", 2),
        ("tracker", "--tracker.N 7", "tracker.update_every", 7),
        ("segmentation", "--tp_ratio 0.9", "model.prune_ratio", 0.9),
    ],
)
def test_other_spellings_keep_their_meaning(recipe, flags, key, value):
    configs = []
    launch(configs.append, find(f"recipes.{recipe}.Config", {}), flags.split())
    assert read(configs[0], key) == value


@each("commands")
def test_commands_take_their_arguments(name, released):
    current = arguments(name)
    assert released.keys() - current.keys() == set()
    for flag, old in released.items():
        assert current[flag]["values"] in (old["values"], *WIDER.get(old["values"], ())), flag
    required = [flag for flag, now in current.items() if now["required"]]
    assert [flag for flag in required if not released.get(flag, {}).get("required")] == []


@pytest.mark.parametrize("version", SNAPSHOTS)
def test_files_that_the_docs_name_are_there(version):
    assert [name for name in SNAPSHOTS[version]["files"] if not (ROOT / name).is_file()] == []

"""Describes the public interface, and writes a release's snapshot of it.

python -m tests.formats.interface 0.2.0
"""

import argparse
import dataclasses
import inspect
import io
import json
import pkgutil
import runpy
import sys
import tempfile
import typing
from contextlib import chdir, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from unittest import mock

import torch

import toolkit
from recipes.cli import main
from recipes.tracking import Sighting

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
RECIPES = ("ftr", "tsr", "ssu", "tracker", "policy", "segmentation")
# What the docs offer, beside every name in `toolkit` and each recipe's `Config` and `train`.
_MEMBERS = {
    "toolkit.Run": """__enter__ __exit__ config folder accelerator device clock prepare tuning
        start_at is_fresh resume batches finished schedule_steps log validation_due report picture
        save_if_due save evaluation_batches checkpoints_to_test record_test
        performance load_init finish log_image""",
    "toolkit.EMA": "update",
    "toolkit.Run.tuning": "place memory_format compile_regions compile graph precision autocast",
    "toolkit.Clock": "batch_size epoch_size step samples epoch tick tock every",
    "toolkit.Draw": "rng index position step names",
    "toolkit.Evaluation": "gather tasks means",
    "toolkit.Means": "add merged",
    "toolkit.Schedule": "__call__ lr rate warmup decay floor every factor",
    "toolkit.RunConfig": "recipe presets may_change key_aliases code_keys check translate folder",
    "toolkit.Speed": """parameters macs latency_ms latency_iqr_ms samples_per_second
        peak_memory_mib parts""",
    "recipes.inpainting.Inpainter": "load __call__ fill_file fill_folder",
    "recipes.rl.Policy": "load reset act",
    "recipes.tracking.Tracker": "load init update init_all update_all",
    "recipes.tracking.Sighting": "box confidence lost",
    "recipes.volumes.Segmenter": "load __call__ export with_probabilities volumes",
}
# Users get these from the library, and do not construct them.
_HANDED_OUT = ("toolkit.Speed", "recipes.tracking.Tracker", "recipes.volumes.Segmenter")
_FUNCTIONS = (
    *("recipes.cli.main", "recipes.inpainting.grow_hole", "recipes.volumes.save_image"),
    *("recipes.tracking.open_video", "recipes.tracking.track_video"),
)
_SUB_PACKAGES = ("check", "checkpoint", "config", "data", "distributed", "logs", "performance")
_SUB_COMMANDS = (
    *("inpaint", "track", "play", "record", "segment"),
    *("export", "runs", "serve", "compare", "check"),
)
# Each ends before any work. `--nodes 0` reaches the parsers of ZITS's own flags.
_COMMANDS = (
    *(f"steadyloop {name} --help" for name in _SUB_COMMANDS),
    *(f"recipes/{name}.py --help" for name in (*RECIPES, "speed_test")),
    *(f"recipes/{name}.py --nodes 0" for name in ("ftr", "tsr")),
    *(f"benchmarks/{name}.py --help" for name in ("soak", "policy_quality", "tracker_loading")),
    "benchmarks/speed/__main__.py --help",
)
_FILES = ("accelerate_configs/*", "benchmarks/*.py", "examples/*.py", "notebooks/*.ipynb")
# Entries of the user's naming have keys too, which show only once there is an entry.
_ENTRIES = {
    "policy": {"stages": {"first": {}}},
    "tracker": {"extra_data": [{"path": "clips"}]},
}


def instances():
    """Of the classes whose attributes only an instance has. Writes to the working folder."""
    config = toolkit.load_config(toolkit.RunConfig, threads=1)
    with toolkit.Run(config) as run:
        tuning = run.tuning
    return {
        "toolkit.Run": run,
        "toolkit.Run.tuning": tuning,
        "toolkit.Clock": toolkit.Clock(),
        "toolkit.Draw": toolkit.Draw(index=0, position=0, step=0, rng=None),
        "toolkit.Evaluation": toolkit.Evaluation([]),
        "toolkit.RunConfig": config,
        "toolkit.Speed": toolkit.measure_speed(torch.nn.Linear(1, 1), torch.ones(1, 1), repeats=2),
        "recipes.tracking.Sighting": Sighting((0, 0, 1, 1), 1.0, False),
    }


def find(name, examples):
    owner, _, member = name.rpartition(".")
    return getattr(examples[owner] if owner in examples else pkgutil.resolve_name(owner), member)


def parameters(function):
    """Each one's kind and whether it has a default, by name and in order."""
    return {
        one.name: f"{one.kind.name} {'required' if one.default is one.empty else 'optional'}"
        for one in inspect.signature(function).parameters.values()
        if one.name != "self"
    }


def arguments(command):
    """What the parsers that a command line meets accept: flags by name, the others by place."""
    parsers, parse = [], argparse.ArgumentParser.parse_known_args

    def noting(parser, *args, **options):
        parsers.append(parser)
        return parse(parser, *args, **options)

    program, *words = command.split()
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", noting),
        mock.patch.object(sys, "argv", [program, *words]),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
        suppress(SystemExit),
    ):
        if program == "steadyloop":
            main(words)
        else:
            runpy.run_path(str(ROOT / program), run_name="__main__")
    actions = [one for parser in parsers for one in parser._actions if one.nargs != argparse.PARSER]
    named = {flag: one for one in actions for flag in one.option_strings}
    placed = enumerate((one for one in actions if not one.option_strings), start=1)
    return {
        name: {"values": 1 if one.nargs is None else one.nargs, "required": one.required}
        for name, one in (named | {f"argument {place}": one for place, one in placed}).items()
    }


def plain(value):
    """As JSON holds it."""
    return json.loads(json.dumps(value, default=dataclasses.asdict))


def _leaves(group, prefix=""):
    """Each dotted key, with its value and its type."""
    for name, hint in typing.get_type_hints(type(group)).items():
        if typing.get_origin(hint) is typing.ClassVar:
            continue
        value = getattr(group, name)
        if dataclasses.is_dataclass(value):
            yield from _leaves(value, f"{prefix}{name}.")
        elif isinstance(value, dict) and any(map(dataclasses.is_dataclass, value.values())):
            for entry, inner in value.items():
                yield from _leaves(inner, f"{prefix}{name}.{entry}.")
        else:
            yield prefix + name, plain(value), hint


def _describe_config(kind):
    leaves = list(_leaves(toolkit.load_config(kind, **_ENTRIES.get(kind.recipe, {}))))
    return {
        "keys": {key: value for key, value, _ in leaves},
        "choices": {
            key: typing.get_args(hint)
            for key, _, hint in leaves
            if typing.get_origin(hint) is typing.Literal
        },
        "presets": sorted(path.stem for path in kind.presets.glob("*.yml")) if kind.presets else [],
    }


def snapshot():
    examples = instances()
    configs = ["toolkit.RunConfig", *(f"recipes.{name}.Config" for name in RECIPES)]
    names = {f"toolkit.{name}" for name in toolkit.__all__} | {*configs, *_MEMBERS}
    names |= {*_FUNCTIONS, "recipes.volumes.Config"}
    for package in (f"toolkit.{name}" for name in _SUB_PACKAGES):
        names |= {f"{package}.{name}" for name in pkgutil.resolve_name(package).__all__}
    names |= {f"recipes.{name}.train" for name in RECIPES}
    names |= {f"{owner}.{one}" for owner, members in _MEMBERS.items() for one in members.split()}
    signatures = dict.fromkeys(sorted(names))
    for name in names - {*_HANDED_OUT, "toolkit.Run.__exit__"}:
        found = find(name, examples)
        # Configs are built by keyword, and exceptions have no signature of their own.
        is_class = inspect.isclass(found) and not issubclass(found, toolkit.RunConfig | Exception)
        if is_class or inspect.isroutine(found):
            signatures[name] = parameters(found)
    described = {name: _describe_config(find(name, {})) for name in configs}
    commands = {command: arguments(command) for command in _COMMANDS}
    for name in RECIPES:  # A setting's flag is tested by using it, since an alias may be unlisted.
        for key in described[f"recipes.{name}.Config"]["keys"]:
            commands[f"recipes/{name}.py --help"].pop(f"--{key}", None)
    files = sorted(str(path.relative_to(ROOT)) for one in _FILES for path in ROOT.glob(one))
    return {"names": signatures, "configs": described, "commands": commands, "files": files}


if __name__ == "__main__":
    (version,) = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        text = json.dumps(snapshot(), indent=1)
    with (HERE / version / "interface.json").open("x") as file:
        print(text, file=file)

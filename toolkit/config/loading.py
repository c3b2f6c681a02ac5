"""Building a config from defaults, presets, YAML files and values, and saving one."""

import dataclasses
import os
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from toolkit.checkpoint import migrations
from toolkit.config import settings
from toolkit.config.run_config import Config, RunConfig
from toolkit.config.user_code import require_code_is_named
from toolkit.console import logger
from toolkit.errors import UserError, require, require_no_dangling_link
from toolkit.files import user_path

CONFIG_FILE = "config.yml"
# These say how one launch finds its run. They are no part of the experiment, and are not saved.
LAUNCH_KEYS = ("path", "job_name", "mode", "resume", "mirror", "profile")
# A launch fills these in itself.
_SETTLED_AT_LAUNCH = ("threads", "schedule_steps")


def preset_names(kind: type[RunConfig]) -> list[str]:
    """Return the presets of the config class `kind`."""
    return sorted(path.stem for path in kind.presets.glob("*.yml")) if kind.presets else []


def load_config(kind: type[Config], config: str | Path | None = None, **values: Any) -> Config:
    """Build and check a config: defaults, then a preset or YAML file, then `values`.

    Args:
        kind: A subclass of `RunConfig`.
        config: A preset's name, or a YAML file.
        **values: Settings, whose keys may be nested or dotted.

    Example:
        train(load_config(Config, "small", steps=100, lr=1e-4))
    """
    loaded = apply_layers(kind(), None if config is None else str(config), values)
    require_code_is_named(loaded, values)
    settings.check_settings(loaded)
    return loaded


def apply_layers(base: Config, source: str | None, values: Mapping[str, Any]) -> Config:
    """Lay the preset or file `source`, and then `values`, over a copy of `base`.

    The result is not checked.
    """
    if source is not None:
        base = _apply_source(base, source, Path(), ())
    return _apply_values(base, values)


def _apply_values(base: Config, values: Mapping[str, Any]) -> Config:
    """Apply one layer. If it gives `steps` alone, they replace the `epochs` of those below it."""
    if str(values.get("accumulate")).lower() == "auto":
        values = {**values, "accumulate": 1, "auto_accumulate": True}
    values = base.translate(values)
    config, given = (
        settings.override(base, values),
        {key.lower() for key, _ in settings.flatten(values)},
    )
    for key in given:
        *parents, name = key.split(".")
        group: Any = config
        for parent in parents:
            group = getattr(group, parent, None)
        epochs = ".".join([*parents, "epochs"])
        if name == "steps" and epochs not in given and getattr(group, "epochs_set_length", False):
            config = settings.override(config, {epochs: None}) if group.steps else config
    return config


def _apply_source(base: Config, source: str, beside: Path, children: tuple[Path, ...]) -> Config:
    """Apply a preset or a user's file, and note its name."""
    source = source.lower() if source.lower() in preset_names(type(base)) else source
    # A parent file is named relative to its child, and must be found without it.
    is_parent_file = children and source not in preset_names(type(base))
    name = str(beside / user_path(source)) if is_parent_file else source
    return settings.override(_apply_file(base, source, beside, children), {"config": name})


def _apply_file(base: Config, source: str, beside: Path, children: tuple[Path, ...]) -> Config:
    presets = preset_names(type(base))
    if source in presets and base.presets:
        path = base.presets / f"{source}.yml"
    else:
        path = beside / user_path(source)
        require_no_dangling_link(path)
        known = f"a preset ({', '.join(presets)})" if presets else "a preset"
        is_file = os.path.isfile(path)  # noqa: PTH113  (Path's raises on an overlong name.)
        require(is_file, f"config {source} is neither a file nor {known}")
    require(path.resolve() not in children, f"{path} builds on itself")
    values = settings.read_yaml(path)
    if not values and source not in presets:
        logger.warning(f"{path} sets nothing")
    parent = next((values.pop(key) for key in list(values) if key.lower() == "config"), None)
    if parent not in (None, "", "null"):
        base = _apply_source(base, str(parent), path.parent, (*children, path.resolve()))
    try:
        return _apply_values(base, migrated(type(base), values))
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def to_yaml(config: RunConfig) -> str:
    """Write out the whole experiment. As a config file it needs no preset behind it."""
    return yaml.safe_dump(_experiment(config), sort_keys=False, default_flow_style=None, width=100)


def _experiment(config: RunConfig) -> dict[str, Any]:
    values = settings.as_plain(config)
    return {key: value for key, value in values.items() if key not in ("config", *LAUNCH_KEYS)}


def flat_experiment(config: RunConfig) -> dict[str, Any]:
    """Return the settings that a run saves, by dotted key."""
    return dict(settings.flatten(_experiment(config)))


def differences(old: RunConfig, new: RunConfig) -> dict[str, tuple[Any, Any]]:
    """Return the old and the new value of each dotted key in which two experiments differ."""
    before, after = flat_experiment(old), flat_experiment(new)
    pairs = {key: (before.get(key), after.get(key)) for key in before | after}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def migrated(kind: type[RunConfig], values: dict[str, Any]) -> dict[str, Any]:
    """Return a config file's `values` in the current format, if a run stored them."""
    return migrations.settings(values, kind.recipe, [one.name for one in dataclasses.fields(kind)])


def from_stored(
    kind: type[Config], values: dict[str, Any], path: Path, removed: list[str] | None = None
) -> Config:
    """Build a config from one that a run or an export stored.

    Args:
        kind: Its class. A stored key that the class no longer has is left out.
        values: The content of the file.
        path: The file, for an error to name.
        removed: Receives the keys that were left out.
    """
    try:
        return settings.override(kind(), migrated(kind, values), [] if removed is None else removed)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _as_text(config: RunConfig) -> dict[str, str]:
    def text(value: object) -> str:
        # A float's default may be written as a whole number.
        return (
            str(value).lower().removesuffix(".0") if isinstance(value, bool | float) else str(value)
        )

    pairs = flat_experiment(config).items()
    return {key: text(value) for key, value in pairs if key not in _SETTLED_AT_LAUNCH}


def defaults_of(kind: type[RunConfig], source: str | None) -> dict[str, str]:
    """Return the defaults of `kind` by dotted key, or those of `source` if it is a preset."""
    return _as_text(apply_layers(kind(), source if source in preset_names(kind) else None, {}))


def describe(config: RunConfig, source: str | None, defaults: Mapping[str, str]) -> str:
    """Describe a launch: its folder, and the settings that differ from `defaults`."""
    is_preset = source in preset_names(type(config))
    basis = f"the preset {source}" if is_preset else "the defaults"
    own = [f"{key}={text}" for key, text in _as_text(config).items() if defaults.get(key) != text]
    summary = f"settings: {basis}" + (f", with {', '.join(own)}" if own else "")
    lines = [
        f"{config.mode} in {config.folder}",
        *textwrap.wrap(
            summary, 100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        ),
    ]
    if config.mode == "train":
        length = f"{config.epochs:g} epochs" if config.pending_epochs else f"{config.steps:,} steps"
        lines.append(f"{length}; all settings are in {config.folder / CONFIG_FILE}")
    return "\n".join(lines)


def edited_defaults(
    config: RunConfig, first: Mapping[str, str], current: Mapping[str, str]
) -> list[str]:
    """Describe each default that has changed since the first launch, but not for this run."""
    return [
        f"the default of {key} is now {current[key]}, but this run keeps its saved {text}"
        for key, text in _as_text(config).items()
        if first.get(key) == text != current.get(key, text)
    ]

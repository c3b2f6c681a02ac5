"""Building a config from defaults, presets, YAML files and values, and saving one."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from toolkit.config import settings
from toolkit.config.added_settings import unused_settings
from toolkit.config.run_config import Config, RunConfig
from toolkit.config.user_code import require_code_is_named
from toolkit.console import logger
from toolkit.errors import UserError, require, require_no_dangling_link
from toolkit.files import user_path

CONFIG_FILE = "config.yml"
# These say how one launch finds its run. They are no part of the experiment, and are not saved.
LAUNCH_KEYS = ("path", "job_name", "mode", "resume")


def preset_names(kind: type[RunConfig]) -> list[str]:
    """The presets of the config class `kind`."""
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
    """A copy of `base` with the preset or file `source` laid over it, then `values`. Unchecked."""
    if source is not None:
        base = _apply_source(base, source, Path(), ())
    return settings.override(base, base.translate(values))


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
        return settings.override(base, base.translate(values))
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def to_yaml(config: RunConfig) -> str:
    """The whole experiment. As a config file it needs no preset behind it."""
    values = settings.as_plain(config)
    # A saved config without a data version would read as version 1.
    left_out = {"config", *LAUNCH_KEYS, *unused_settings(config)} - {"data_version"}
    kept = {key: value for key, value in values.items() if key not in left_out}
    return yaml.safe_dump(kept, sort_keys=False, default_flow_style=None, width=100)


def saved_config(kind: type[Config], folder: Path, removed: list[str] | None = None) -> Config:
    """The config that is saved in a folder.

    Args:
        kind: Its class. A saved key that the class no longer has is left out.
        folder: A run folder, a checkpoint or an exported model.
        removed: Receives the keys that were left out.
    """
    path, base = folder / CONFIG_FILE, kind()
    values = settings.read_yaml(path)
    if "data_version" not in kind._taken_names:
        values.setdefault("data_version", "1")  # Release 0.1.0 had no such key.
    try:
        return settings.override(base, base.translate(values), [] if removed is None else removed)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None

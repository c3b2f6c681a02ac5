"""Building a config from defaults, presets, YAML files and values, and saving one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from toolkit.config import settings
from toolkit.config.added_settings import unused_settings
from toolkit.config.run_config import Config, RunConfig
from toolkit.config.user_code import require_code_is_named
from toolkit.console import logger
from toolkit.errors import UserError, require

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
    return settings.override(_apply_file(base, source, beside, children), {"config": source})


def _apply_file(base: Config, source: str, beside: Path, children: tuple[Path, ...]) -> Config:
    presets = preset_names(type(base))
    if source in presets and base.presets:
        path = base.presets / f"{source}.yml"
    else:
        path = beside / Path(source).expanduser()
        known = f"a preset ({', '.join(presets)})" if presets else "a preset"
        require(path.is_file(), f"config {source} is neither a file nor {known}")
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
    left_out = ("config", *LAUNCH_KEYS, *unused_settings(config))
    kept = {key: value for key, value in values.items() if key not in left_out}
    return yaml.safe_dump(kept, sort_keys=False, default_flow_style=None, width=100)


def saved_config(kind: type[Config], folder: Path) -> Config:
    """The config of class `kind` in `folder`: a run folder, a checkpoint or an exported model."""
    return _apply_file(kind(), str(folder / CONFIG_FILE), Path(), ())

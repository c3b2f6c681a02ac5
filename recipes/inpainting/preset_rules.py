"""When a launch takes the demo's preset, and what a preset means for a run of release 0.1.0."""

from collections.abc import Sequence
from typing import Any

from recipes.inpainting.config import FtrConfig
from toolkit import load_config, split_launch_flags
from toolkit.checkpoint import data_version, find_checkpoints, preset_of, recipe_of, saved_settings
from toolkit.config import apply_layers, as_plain, flatten, override, parse_flags


def demo_by_default(argv: Sequence[str]) -> list[str]:
    """`argv`, with `-c demo` if it names no config, photos or weights, and no other run."""
    _, flags = split_launch_flags(argv)
    config = apply_layers(FtrConfig(), None, parse_flags(FtrConfig, flags))
    names_inputs = config.config or config.data or config.val_data or config.init or config.resume
    is_other_run = recipe_of(config.folder) and preset_of(config.folder) != "demo"
    return list(argv) if names_inputs or is_other_run else ["-c", "demo", *argv]


def with_released_preset(config: FtrConfig) -> FtrConfig:
    """Keep a run that 0.1.0 began from taking the values that its preset has gained since.

    Then `demo` held the defaults alone, and no preset had augmentations.
    """
    origin = config.folder if recipe_of(config.folder) else None
    origin = origin or (find_checkpoints(config.resume)[-1] if config.resume else None)
    if not config.preset or not origin or data_version(config) > 1:
        return config
    current, defaults = _by_key(config), _by_key(FtrConfig())
    gained = {
        key
        for variant in ({}, {"lama": config.lama})
        for key, value in _by_key(load_config(FtrConfig, config.preset, **variant)).items()
        if current[key] == value != defaults[key]
        and (config.preset == "demo" or key.startswith("augment."))
    }
    saved = _by_key(saved_settings(FtrConfig, origin))
    return override(config, {key: saved[key] for key in gained - {"config", "lama"}})


def _by_key(config: FtrConfig) -> dict[str, Any]:
    return dict(flatten(as_plain(config)))

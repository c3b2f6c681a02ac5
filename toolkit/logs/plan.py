"""What a launch says about its settings: only where they leave the preset or the defaults."""

import textwrap
from collections.abc import Mapping

from toolkit.config import settings
from toolkit.config.loading import CONFIG_FILE, LAUNCH_KEYS, apply_layers, preset_names
from toolkit.config.run_config import RunConfig

# A launch fills these in itself.
_SETTLED_AT_LAUNCH = ("threads", "schedule_steps", "data_version")


def _without_point(value: object) -> str:
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _as_text(config: RunConfig) -> dict[str, str]:
    pairs = settings.flatten(settings.as_plain(config))
    return {
        # A float's default may be written as a whole number.
        key: str(value).lower() if isinstance(value, bool) else _without_point(value)
        for key, value in pairs
        if key not in ("config", *LAUNCH_KEYS, *_SETTLED_AT_LAUNCH)
    }


def defaults_of(kind: type[RunConfig], source: str | None) -> dict[str, str]:
    """The settings of `kind` by dotted key, with `source` laid over them if that is a preset."""
    return _as_text(apply_layers(kind(), source if source in preset_names(kind) else None, {}))


def describe(config: RunConfig, source: str | None, defaults: Mapping[str, str]) -> str:
    """Where the launch works, how its settings differ from `defaults`, and where they all are."""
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
        lines.append(f"{config.steps:,} steps; all settings are in {config.folder / CONFIG_FILE}")
    return "\n".join(lines)


def edited_defaults(
    config: RunConfig, first: Mapping[str, str], current: Mapping[str, str]
) -> list[str]:
    """A note for each default that has changed since the first launch, but not for this run."""
    return [
        f"the default of {key} is now {current[key]}, but this run keeps its saved {text}"
        for key, text in _as_text(config).items()
        if first.get(key) == text != current.get(key, text)
    ]

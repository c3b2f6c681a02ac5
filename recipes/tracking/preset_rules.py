"""What a preset means for a run that release 0.1.0 began."""

from recipes.tracking.config import Config
from toolkit import load_config, logger
from toolkit.checkpoint import data_version
from toolkit.config import as_plain, flatten, override

# The settings of `small` that have changed, with the values that they had then.
_RELEASED_SMALL = {
    "steps": 2500,
    "validate_every": 1250,
    "pairs.negatives": 0.15,
    "pairs.vanished": 0.0,
    "tracker.redetect": False,
    "tracker.lost_below": 0.5,
    "tracker.found_above": 0.8,
    "tracker.anchor": 0.0,
    "tracker.momentum": 0.0,
}


def with_released_preset(config: Config) -> Config:
    """Keep such a run from taking the values that its preset has gained since."""
    if data_version(config) > 1:
        return config
    kept: dict[str, object] = {"pairs.cache_crops": False} if config.pairs.cache_crops else {}
    if config.pairs.vanished:  # That release had no such key, so today's `small` has set it.
        gained = flatten(as_plain(load_config(Config, "small")))
        current = dict(flatten(as_plain(config)))
        unchanged = [key for key, value in gained if current[key] == value]
        kept |= {key: _RELEASED_SMALL[key] for key in unchanged if key in _RELEASED_SMALL}
    for key, value in kept.items():
        logger.info(f"{key} stays {value} in this run, as its preset had it when it began")
    return override(config, kept)

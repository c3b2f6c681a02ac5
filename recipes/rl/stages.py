"""A run's stages: their settings, their teacher forcing, and when each ends early."""

import dataclasses
import math
import re
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from recipes.rl.config import Config
from toolkit import Means, as_stage, require

RECENT_EPISODES = 100
_OWN_METRICS = ("reward", "success", "ep_length")


def earlier_stages(config: Config) -> dict[str, Config]:
    """Each stage before the last, as a run of its own in `stages/NAME`."""
    stages = {}
    for name, stage in config.stages.items():
        require(
            re.fullmatch(r"[\w-]+", name), f"the stage name {name!r} must be letters, digits or _"
        )
        own = {key: value for key, value in vars(stage).items() if value is not None}
        schedule = dataclasses.replace(config.schedule, lr=own.pop("rate", config.schedule.lr))
        own |= {"schedule": schedule, "schedule_steps": None, "stages": {}}
        stages[name] = as_stage(dataclasses.replace(config, **own), name, config)
    return stages


def describe_plan(config: Config) -> str:
    lines = ["stages:"]
    for name, stage in [*earlier_stages(config).items(), ("(last)", config)]:
        losses = " + ".join(f"{weight:g} {loss}" for loss, weight in stage.losses.items() if weight)
        forcing = f", teacher forcing {stage.teacher_forcing}" if stage.teacher_forcing else ""
        length = f"{'up to ' * stage.stop.is_set}{stage.steps:,} steps"
        lines.append(f"  {name}: {length} of {losses}{forcing}")
    return "\n".join(lines)


def teacher_forcing(config: Config, step: int) -> float:
    """The probability that the expert's action replaces the policy's."""
    points = config.teacher_forcing or [0.0]
    return float(np.interp(config.progress(step), np.linspace(0, 1, len(points)), points))


class Scores:
    """The latest training episodes and validation of all processes, which decide an early stop."""

    def __init__(self, config: Config) -> None:
        self._stop = config.stop
        self._episodes: deque[dict[str, float]] = deque(maxlen=RECENT_EPISODES)
        self.training: dict[str, float] = {}
        self.validation: dict[str, float] = {}

    def add(self, episodes: Sequence[Mapping[str, Any]]) -> None:
        if not episodes:
            return
        self._episodes += (
            {key: one for key, one in record.items() if _is_number(one)} for record in episodes
        )
        means = Means()
        for record in self._episodes:
            means.add(record)
        self.training = {
            key if key in _OWN_METRICS else f"info/{key}": mean
            for key, mean in means.local().items()
        }

    @property
    def is_good_enough(self) -> bool:
        stop = self._stop
        if not stop.is_set or (stop.on == "train" and len(self._episodes) < RECENT_EPISODES):
            return False
        score = (self.training if stop.on == "train" else self.validation).get(
            stop.metric, math.nan
        )
        is_high = stop.at_least is None or score >= stop.at_least
        return is_high and (stop.at_most is None or score <= stop.at_most)

    def state_dict(self) -> dict[str, Any]:
        return {"episodes": list(self._episodes), "validation": self.validation}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.add(state["episodes"])
        self.validation = state["validation"]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)

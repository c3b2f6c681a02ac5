"""Episode metrics: merged for an evaluation, and averaged over recent training episodes."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from recipes.rl.config import Config
from recipes.rl.envs.sampler import Records
from toolkit import Evaluation, Means

RECENT_EPISODES = 100
_EPISODE_METRICS = ("reward", "success", "ep_length")


def score(records: Records) -> Evaluation:
    """Merge every process's records, leaving out episodes that report `success: None`."""
    scored = {
        task: record
        for task, record in records.items()
        if record.keys() - {"task_info"} and record.get("success", 0) is not None
    }
    return Evaluation.gather(scored)


class Scores:
    """Recent training episodes and the latest validation, which decide early stopping."""

    def __init__(self, config: Config) -> None:
        self._stop = config.stop
        self._episodes: deque[dict[str, float]] = deque(maxlen=RECENT_EPISODES)
        self.training: dict[str, float] = {}
        self.validation: dict[str, float] = {}

    def add(self, episodes: Sequence[Mapping[str, Any]]) -> None:
        if not episodes:
            return
        self._episodes += (
            {key: value for key, value in record.items() if _is_number(value)}
            for record in episodes
        )
        means = Means()
        for record in self._episodes:
            means.add(record)
        self.training = {
            key if key in _EPISODE_METRICS else f"info/{key}": mean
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

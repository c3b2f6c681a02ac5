"""One environment as the recipe uses it: seeded episodes, checked steps and their records."""

import math
import zlib
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from recipes.rl.config import Config
from recipes.rl.envs.experts import Expert
from recipes.rl.envs.making import make_env
from recipes.rl.envs.views import Snapshot, take_snapshot
from recipes.rl.spaces import MASK, EnvError, Observation
from toolkit.data import rng_for

Record = dict[str, Any]
"""A finished episode's metrics."""
Records = dict[int, Record]


Split = Literal["test", "val"]
# Testing, validation and training draw their seeds from disjoint ranges.
_FIRST_TASK = {"test": 0, "val": 2**29}
_FIRST_TRAINING = 2**30


def task_seeds(split: Split, count: int) -> range:
    """Return the seeds of a split's first `count` episodes, which are the same for every run."""
    return range(_FIRST_TASK[split], _FIRST_TASK[split] + count)


def training_seed(seed: int, *keys: int | str) -> int:
    return int(rng_for(seed, "episode", *keys).integers(_FIRST_TRAINING, 2**31 - 2**20))


class Outcome(NamedTuple):
    observation: Observation
    reward: float = 0.0
    is_truncated: bool = False
    """Whether the episode was cut short, so that its return bootstraps from the last value."""
    record: Record | None = None
    """The episode's metrics, if it has ended."""


def episode_record(reward: float, length: int, info: Mapping[str, Any], spec: Any) -> Record:
    """Return an episode's metrics, with the numbers and text of its last `info`."""
    extras = {
        key: value.item() if isinstance(value, np.generic) else value
        for key, value in info.items()
        if isinstance(key, str)
        and isinstance(value, int | float | str | np.number | np.bool_ | None)
    }
    record: Record = {"reward": reward}
    if stated := [extras.pop(key) for key in ("success", "is_success") if key in extras]:
        record["success"] = None if stated[0] is None else float(stated[0])
    elif (threshold := getattr(spec, "reward_threshold", None)) is not None:
        record["success"] = float(reward >= threshold)
    # Only MiniGrid is known to pay for success. Elsewhere, see `with_failures`.
    elif reward > 0 or str(getattr(spec, "entry_point", "")).startswith("minigrid"):
        record["success"] = float(reward > 0)
    record["ep_length"] = length
    return record | {key: value for key, value in extras.items() if key not in record}


def with_failures(records: Collection[Record]) -> list[Record]:
    """Count the episodes without a `success` as failures, unless no episode has one to report."""
    failure = {"success": 0.0} if any("success" in record for record in records) else {}
    return [record if "success" in record else record | failure for record in records]


class Sampler:
    """One environment and its expert. A pool calls each method with exactly one argument."""

    def __init__(self, config: Config, env: Any = None, *, rendered: bool = False) -> None:
        self._config, self._spaces = config, config.spaces
        self._env = make_env(config, rendered=rendered) if env is None else env
        self._expert = Expert(config.expert, config.spaces) if config.expert else None

    def begin(self, seed: int) -> Observation:
        self._reward, self._length, self._checksum = 0.0, 0, 0
        observation, info = self._env.reset(seed=seed)
        return self._see(observation, info)

    def step(self, action: Any) -> Outcome:
        taken = self._spaces.for_env(action)
        observation, reward, terminated, truncated, info = self._env.step(taken)
        reward = float(reward)
        if not math.isfinite(reward):
            raise EnvError(f"returned a reward of {reward}")
        self._reward += reward
        self._length += 1
        seen = self._see(observation, info, action, reward)
        if not (terminated or truncated or self._length >= self._config.episode_limit):
            return Outcome(seen, reward)
        record = episode_record(self._reward, self._length, info, self._env.spec)
        return Outcome(seen, reward, not terminated, record)

    def _see(
        self, observation: Any, info: Mapping[str, Any], action: Any = None, reward: float = 0.0
    ) -> Observation:
        self._raw, self._info = observation, info
        self._seen = self._spaces.read(observation, info) | self._spaces.feedback(action, reward)
        for value in self._seen.values():
            content = value.encode() if isinstance(value, str) else value.tobytes()
            self._checksum = zlib.crc32(content, self._checksum)
        return self._seen

    def fingerprint(self, _: None = None) -> str:
        """Return a checksum of the episode's observations and reward so far, to verify a replay."""
        return f"{self._checksum} {self._reward}"

    def ask_expert(self, _: None = None) -> np.ndarray | None:
        assert self._expert
        return self._expert(self._env, self._raw, self._seen.get(MASK))

    def snapshot(self, _: None = None) -> Snapshot:
        return take_snapshot(self._env, self._spaces, self._seen, self._info)

    def close(self, _: None = None) -> None:
        self._env.close()

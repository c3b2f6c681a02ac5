"""A natively batched environment, under any of Gymnasium's autoreset modes."""

import functools
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from recipes.rl.config import Config
from recipes.rl.envs.guard import guarded
from recipes.rl.envs.making import make_raw
from recipes.rl.envs.sampler import episode_record, training_seed
from recipes.rl.envs.seeded import Transition
from recipes.rl.spaces import EnvError, Observation, Observations, row_of
from toolkit import distributed


class NativeEnvs:
    """This process's `slots` of the run's environments, as one vector environment.

    Its episodes share a random generator, so none can be replayed alone. Its attributes are saved
    instead, provided that they are all plain data.
    """

    def __init__(self, config: Config, slots: range) -> None:
        self._config, self._spaces, self._slots = config, config.spaces, slots
        self._guarded = functools.partial(guarded, config.env, config.timeout)
        with self._guarded():
            self._batch = make_raw(config, len(slots))
        mode = self._batch.metadata.get("autoreset_mode", "NextStep")
        self._mode = getattr(mode, "value", mode)
        self._rewards, self._lengths = np.zeros(len(slots)), np.zeros(len(slots), int)
        self._is_resetting = np.zeros(len(slots), bool)
        self._steps = 0

    def start(self, saved: list[Any] | None) -> tuple[Observations, np.ndarray]:
        """Reset or restore the batch. Return the observations, and which rows began afresh."""
        self._steps = saved[0]["steps"] if saved else 0
        seed = training_seed(self._config.seed, "native", self._slots.start, self._steps)
        with self._guarded():
            self._seen = self._spaces.read_batch(*self._batch.reset(seed=seed))
        self._seen |= self._spaces.feedback(None, np.zeros(len(self._slots)))
        part = saved[distributed.rank()] if saved and len(saved) == distributed.world_size() else {}
        if part.get("attributes") is None:
            return self._seen, np.ones(len(self._slots), bool)
        vars(self._batch).update(_from_plain(part["attributes"]))
        self._seen, self._rewards, self._lengths, self._is_resetting = _from_plain(part["episodes"])
        return self._seen, np.zeros(len(self._slots), bool)

    def step(self, actions: np.ndarray) -> Transition:
        with self._guarded():
            return self._step(actions)

    def _step(self, actions: np.ndarray) -> Transition:
        outcome = self._batch.step(self._spaces.for_env(actions))
        observation, rewards, terminated, truncated, info = outcome
        if not np.isfinite(rewards).all():
            raise EnvError("returned a reward of NaN or infinity")
        feedback = self._spaces.feedback(actions, rewards)
        self._seen = self._spaces.read_batch(observation, info) | feedback
        is_real, ended = ~self._is_resetting, np.logical_or(terminated, truncated)
        self._steps += 1
        self._rewards += rewards
        self._lengths += is_real

        records, last_seen = {}, {}
        for row in np.flatnonzero(ended).tolist():
            last, last_info = self._ending(row_of(info, row), row)
            totals = float(self._rewards[row]), int(self._lengths[row])
            records[row] = episode_record(*totals, last_info, self._batch.spec)
            if not terminated[row]:
                last_seen[row] = last
        self._rewards[ended] = self._lengths[ended] = 0

        starts = ended
        if self._mode == "NextStep":
            starts, self._is_resetting = self._is_resetting, ended
        elif self._mode == "Disabled" and records:
            fresh = self._batch.reset(options={"reset_mask": ended.copy()})
            for name, values in self._spaces.read_batch(*fresh).items():
                self._seen[name][ended] = values[ended]
        for values in feedback.values():
            values[starts] = 0
        return Transition(self._seen, starts, np.array(rewards), is_real, records, last_seen)

    def _ending(self, info: dict[str, Any], row: int) -> tuple[Observation, dict[str, Any]]:
        """Return the last observation and `info` of the episode that ended in `row`."""
        last = {name: values[row].copy() for name, values in self._seen.items()}
        if self._mode != "SameStep":
            return last, info
        last_info = info.get("final_info", {})
        return last | self._spaces.read(info["final_obs"], last_info), last_info

    def state(self) -> dict[str, Any]:
        from gymnasium import Space
        from gymnasium.envs.registration import EnvSpec

        changing = {
            name: value
            for name, value in vars(self._batch).items()
            if name != "metadata" and not isinstance(value, Space | EnvSpec)
        }
        try:
            attributes = _to_plain(changing)
        except TypeError:
            attributes = None
        episodes = _to_plain([self._seen, self._rewards, self._lengths, self._is_resetting])
        return {"steps": self._steps, "attributes": attributes, "episodes": episodes}

    def close(self) -> None:
        with suppress(Exception), self._guarded():
            self._batch.close()


def _to_plain(value: Any) -> tuple[str, Any]:
    """Return a tagged copy that a checkpoint may hold, or raise `TypeError` if there is none."""
    if isinstance(value, np.ndarray | np.generic):
        return "array" if value.ndim else "number", torch.from_numpy(np.array(value))
    if isinstance(value, np.random.Generator) and type(value.bit_generator) is np.random.PCG64:
        return "generator", value.bit_generator.state
    if type(value) is dict:
        return "dict", [(_to_plain(key), _to_plain(item)) for key, item in value.items()]
    if type(value) in (list, tuple):
        return type(value).__name__, [_to_plain(item) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return "scalar", value
    raise TypeError(type(value))


def _from_plain(tagged: tuple[str, Any]) -> Any:
    match tagged:
        case "array", tensor:
            return tensor.numpy().copy()
        case "number", tensor:
            return tensor.numpy()[()]
        case "generator", state:
            generator = np.random.default_rng()
            generator.bit_generator.state = state
            return generator
        case "dict", pairs:
            return {_from_plain(key): _from_plain(item) for key, item in pairs}
        case "list" | "tuple" as kind, items:
            return (list if kind == "list" else tuple)(map(_from_plain, items))
    return tagged[1]

"""Training environments with a seed for each episode, so that a resume can replay it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from recipes.rl.config import Config
from recipes.rl.envs.pools import make_pool
from recipes.rl.envs.sampler import Record, training_seed
from recipes.rl.spaces import Observation, Observations, stack


@dataclass
class Transition:
    """One step of several environments. Arrays have a row for each."""

    observations: Observations
    """The observations to act on next."""
    starts: np.ndarray
    """Whether each of those is the first of an episode."""
    rewards: np.ndarray
    is_real: np.ndarray
    """False where an environment ignored the action, and used the step to reset."""
    records: dict[int, Record]
    """The episodes that ended, by row."""
    last_seen: dict[int, Observation]
    """The last observations of those that were truncated."""


class SeededEnvs:
    """This process's `slots` of the run's environments."""

    def __init__(self, config: Config, slots: range, make: Callable[[], Any]) -> None:
        self._seed, self._slots = config.seed, slots
        self.pool = make_pool(make, config)
        self._episodes = dict.fromkeys(slots, 0)
        self._actions: dict[int, list[Any]] = {}

    def start(self, saved: list[Any] | None) -> tuple[Observations, np.ndarray]:
        """Reset, or replay the processes' saved states. Also return which rows began afresh."""
        if saved is None:
            return stack([*self._begin(self._slots).values()]), np.ones(len(self._slots), bool)
        states = {slot: state for part in saved for slot, state in part.items()}
        self._episodes = {slot: states[slot]["episode"] for slot in self._slots}
        seen = self._begin(self._slots)
        self._actions = {slot: states[slot]["actions"].tolist() for slot in self._slots}
        lost = self._replay(seen)
        for slot, fingerprint in self._fingerprints().items():
            if fingerprint != states[slot]["fingerprint"]:
                lost.add(slot)
        seen |= self._begin_next(sorted(lost))
        return stack([*seen.values()]), np.isin(self._slots, [*lost])

    def _replay(self, seen: dict[int, Observation]) -> set[int]:
        """Take the recorded actions, updating `seen`. Return the slots that ended too soon."""
        ended: set[int] = set()
        for step in range(max(map(len, self._actions.values()))):
            actions = {
                slot: taken[step]
                for slot, taken in self._actions.items()
                if step < len(taken) and slot not in ended
            }
            for slot, outcome in self.pool.call("step", actions).items():
                seen[slot] = outcome.observation
                if outcome.record:
                    ended.add(slot)
        return ended

    def _begin(self, slots: Any) -> dict[int, Observation]:
        self._actions |= {slot: [] for slot in slots}
        seeds = {slot: training_seed(self._seed, slot, self._episodes[slot]) for slot in slots}
        return self.pool.call("begin", seeds) if seeds else {}

    def _begin_next(self, slots: list[int]) -> dict[int, Observation]:
        for slot in slots:
            self._episodes[slot] += 1
        return self._begin(slots)

    def step(self, actions: np.ndarray) -> Transition:
        chosen = dict(zip(self._slots, actions.tolist(), strict=True))
        for slot, action in chosen.items():
            self._actions[slot].append(action)
        by_slot = self.pool.call("step", chosen)
        outcomes = [*by_slot.values()]
        ended = {row: outcome for row, outcome in enumerate(outcomes) if outcome.record}
        seen = {slot: outcome.observation for slot, outcome in by_slot.items()}
        seen |= self._begin_next([self._slots[row] for row in ended])
        return Transition(
            stack([*seen.values()]),
            starts=np.array([outcome.record is not None for outcome in outcomes]),
            rewards=np.array([outcome.reward for outcome in outcomes]),
            is_real=np.ones(len(outcomes), bool),
            records={row: end.record for row, end in ended.items()},
            last_seen={row: end.observation for row, end in ended.items() if end.is_truncated},
        )

    def _fingerprints(self) -> dict[int, str]:
        return self.pool.call("fingerprint", dict.fromkeys(self._slots))

    def state(self) -> dict[int, Any]:
        return {
            slot: {
                "episode": self._episodes[slot],
                "actions": torch.tensor(self._actions[slot]),
                "fingerprint": fingerprint,
            }
            for slot, fingerprint in self._fingerprints().items()
        }

    def close(self) -> None:
        self.pool.close()

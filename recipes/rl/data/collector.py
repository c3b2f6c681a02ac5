"""Collecting rollouts, and saving the episodes in progress so that a run resumes exactly."""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recipes.rl.config import Config
from recipes.rl.data.returns import estimate_advantages, standardise
from recipes.rl.data.rollouts import Rollout, local_slots
from recipes.rl.envs.guard import require_finite
from recipes.rl.envs.native import NativeEnvs
from recipes.rl.envs.sampler import Record, Sampler
from recipes.rl.envs.seeded import SeededEnvs
from recipes.rl.envs.spaces import Observations, stack
from recipes.rl.networks.actor_critic import ActorCritic
from recipes.rl.networks.distributions import distribution_for
from recipes.rl.networks.normalisers import LIMIT
from recipes.rl.stages import teacher_forcing
from toolkit import distributed, logger
from toolkit.data import rng_for


@dataclass
class Experience:
    """This process's rollout, with step counts and finished episodes from all processes."""

    rollout: Rollout
    seen: Observations
    """This process's real observations, for the normalisers."""
    steps: int
    forced: int
    labelled: int
    episodes: list[Record]


@dataclass
class _Buffer:
    """The steps of a rollout as they are collected."""

    observations: list[Observations] = field(default_factory=list)
    columns: dict[str, list[np.ndarray]] = field(default_factory=lambda: defaultdict(list))
    episodes: list[tuple[int, int, Record]] = field(default_factory=list)
    last_values: list[tuple[int, int, float]] = field(default_factory=list)
    """The step, row and final value of each truncated episode."""

    def add(self, **values: np.ndarray) -> None:
        for name, value in values.items():
            self.columns[name].append(value)


class Collector:
    """Runs this process's environments. They start at the first `collect`.

    `make` builds something that behaves as a `Sampler`; by default the config's environment.
    """

    def __init__(self, config: Config, make: Callable[[], Any] | None = None) -> None:
        self.config = config
        self._make = make or functools.partial(Sampler, config)
        self._distribution = distribution_for(config.spaces)
        self._envs: SeededEnvs | NativeEnvs | None = None
        self._saved: dict[str, Any] = {}

    @functools.cached_property
    def _slots(self) -> range:
        return local_slots(self.config.envs)

    def collect(self, model: ActorCritic, step: int) -> Experience:
        """The rollout that follows `step`. Every process must call it."""
        if self._envs is None and any(distributed.on_all_processes(lambda: self._start(model))):
            logger.warning(
                f"the environment {self.config.env} could not be brought back to where it was. "
                "Going on with fresh episodes, so the run is no longer bit-identical"
            )
        buffer, state = _Buffer(), self._state
        # In `on_all_processes`, so that a broken environment on one process stops them all.
        finished = distributed.on_all_processes(lambda: self._act(model, step, buffer))
        episodes = sorted(chain(*finished), key=lambda episode: episode[:2])

        rows = {name: np.stack(column) for name, column in buffer.columns.items()}
        observations = stack(buffer.observations)
        rollout = self._assemble(model, state, observations, rows, buffer.last_values)
        real = rows["is_real"]
        counts = distributed.all_gather([real.sum(), rows["forced"].sum(), rows["labelled"].sum()])
        steps, forced, labelled = np.sum(counts, 0).tolist()
        seen = {name: array[real] for name, array in observations.items()}
        records = [record for _, _, record in episodes]
        return Experience(rollout, seen, steps, forced, labelled, records)

    def _start(self, model: ActorCritic) -> bool:
        """Open the environments. Returns whether any saved episode could not be restored."""
        config, slots, saved = self.config, self._slots, self._saved
        self._envs = (
            NativeEnvs(config, slots) if config.native else SeededEnvs(config, slots, self._make)
        )
        self._seen, self._starts = self._envs.start(saved.get("envs"))
        self._state, self._discounted = model.blank_state(len(slots)), np.zeros(len(slots))
        if not saved:
            return False
        is_fresh = self._starts
        self._state.copy_(saved["state"][slots])
        self._starts = saved["starts"][slots].numpy() | is_fresh
        self._discounted = saved["discounted"][slots].numpy() * ~is_fresh
        return bool(is_fresh.any())

    def _act(self, model: ActorCritic, step: int, buffer: _Buffer) -> list[tuple[int, int, Record]]:
        assert self._envs
        config, slots = self.config, self._slots
        # Drawn for all environments and then sliced, to be the same for any number of processes.
        rng, shape = rng_for(config.seed, "actions", step), (config.rollout_steps, config.envs)
        noises = self._distribution.noise(rng, *shape, config.spaces.actions)[:, slots]
        may_force = rng.random(shape)[:, slots] < teacher_forcing(config, step)
        labels = np.zeros((len(slots), config.spaces.actions), np.float32)
        labelled = forced = np.zeros(len(slots), bool)

        for time, noise in enumerate(noises):
            require_finite(self._seen, config.env)
            params, values, self._state = model.step(self._seen, self._state, self._starts)
            actions = self._distribution.sample(params, noise)
            if config.needs_expert:
                labels, labelled = self._labels()
                forced = labelled & may_force[time]
                actions[forced] = self._distribution.sample_label(labels, noise)[forced]
            transition = self._envs.step(actions)

            ended = np.zeros(len(slots), bool)
            ended[[*transition.records]] = True
            self._discounted = config.gamma * self._discounted * ~self._starts + transition.rewards
            buffer.observations.append(self._seen)
            buffer.add(starts=self._starts, params=params, values=values, actions=actions)
            buffer.add(rewards=transition.rewards, discounted=self._discounted, ended=ended)
            buffer.add(is_real=transition.is_real, labels=labels, forced=forced, labelled=labelled)
            buffer.episodes += [(time, slots[row], end) for row, end in transition.records.items()]
            if rows := [*transition.last_seen]:
                last = require_finite(stack([*transition.last_seen.values()]), config.env)
                _, finals, _ = model.step(last, self._state[rows], np.zeros(len(rows), bool))
                buffer.last_values += zip([time] * len(rows), rows, finals, strict=True)
            self._seen, self._starts = transition.observations, transition.starts
        require_finite(self._seen, config.env)
        return buffer.episodes

    def _labels(self) -> tuple[np.ndarray, np.ndarray]:
        assert isinstance(self._envs, SeededEnvs)
        answers = self._envs.ask_expert()
        blank = np.zeros(self.config.spaces.actions, np.float32)
        labels = np.array([blank if label is None else label for label in answers])
        return labels, np.array([label is not None for label in answers])

    def _assemble(
        self,
        model: ActorCritic,
        state: Tensor,
        observations: Observations,
        rows: dict[str, np.ndarray],
        last_values: list[tuple[int, int, float]],
    ) -> Rollout:
        config, values, real = self.config, rows["values"], rows["is_real"]
        rewards = rows["rewards"]
        if model.returns and config.live_losses.keys() != {"imitation"}:
            model.returns.observe(rows["discounted"][real])
            rewards = (rewards / float(model.returns.std)).clip(-LIMIT, LIMIT)

        _, following, _ = model.step(self._seen, self._state, self._starts)
        next_values = np.concatenate([values[1:], following[None]]) * ~rows["ended"]
        for time, row, value in last_values:
            next_values[time, row] = value
        advantages = estimate_advantages(
            rewards, values, next_values, rows["ended"], config.gamma, config.gae_lambda
        )
        on_policy, standardised = real & ~rows["forced"], advantages
        if config.normalise_advantages:
            standardised = standardise(advantages, on_policy)

        params, actions = torch.from_numpy(rows["params"]), torch.from_numpy(rows["actions"])
        numbers = {"values": values, "returns": advantages + values, "labels": rows["labels"]}
        numbers |= {"advantages": advantages, "standardised": standardised}
        numbers |= {"real": real, "on_policy": on_policy, "labelled": rows["labelled"]}
        return Rollout(
            observations={name: torch.from_numpy(array) for name, array in observations.items()},
            state=state[None],
            starts=torch.from_numpy(rows["starts"]),
            actions=actions,
            log_probs=self._distribution.log_prob(params, actions),
            **{name: torch.from_numpy(array.astype(np.float32)) for name, array in numbers.items()},
        ).map(lambda tensor: tensor.to(state.device))

    def state_dict(self) -> dict[str, Any]:
        if self._envs is None:
            return self._saved
        local = self._state.cpu(), torch.tensor(self._starts), torch.tensor(self._discounted)
        state, starts, discounted = map(torch.cat, zip(*distributed.all_gather(local), strict=True))
        envs = distributed.on_all_processes(self._envs.state)
        return {"envs": envs, "state": state, "starts": starts, "discounted": discounted}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state

    def close(self) -> None:
        if self._envs:
            self._envs.close()

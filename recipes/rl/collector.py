"""Gathering experience, and keeping the place in every episode from one launch to the next."""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recipes.rl.config import Config
from recipes.rl.envs.guard import require_finite
from recipes.rl.envs.native import NativeEnvs
from recipes.rl.envs.sampler import Record, Sampler
from recipes.rl.envs.seeded import SeededEnvs
from recipes.rl.networks.actor_critic import ActorCritic
from recipes.rl.networks.distributions import distribution_for
from recipes.rl.networks.normalisers import LIMIT
from recipes.rl.returns import estimate_advantages, standardise
from recipes.rl.rollouts import Rollout, own_slots
from recipes.rl.spaces import Observations, stack
from recipes.rl.stages import teacher_forcing
from toolkit import distributed, logger
from toolkit.data import rng_for


@dataclass
class Experience:
    """A rollout, and facts about it that cover all processes."""

    rollout: Rollout
    seen: Observations
    """This process's real observations, for the normalisers."""
    steps: int
    forced: int
    labelled: int
    episodes: list[Record]


@dataclass
class _Notes:
    """What is written down while acting."""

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
        return own_slots(self.config.envs)

    def collect(self, model: ActorCritic, step: int) -> Experience:
        """The rollout that follows `step`. Every process must call it."""
        if self._envs is None and any(distributed.on_all_processes(lambda: self._start(model))):
            logger.warning(
                f"the environment {self.config.env} could not be brought back to where it was. "
                "Going on with fresh episodes, so the run is no longer bit-identical"
            )
        notes, state = _Notes(), self._state
        # Through `everywhere`, so that one process's broken environment stops them all at once.
        finished = distributed.on_all_processes(lambda: self._act(model, step, notes))
        episodes = sorted((one for part in finished for one in part), key=lambda one: one[:2])

        rows = {name: np.stack(column) for name, column in notes.columns.items()}
        observations = stack(notes.observations)
        rollout = self._assemble(model, state, observations, rows, notes.last_values)
        real = rows["is_real"]
        counts = distributed.all_gather([real.sum(), *rows["taught"].sum((0, 2))])
        steps, forced, labelled = np.sum(counts, 0).tolist()
        seen = {name: one[real] for name, one in observations.items()}
        records = [record for _, _, record in episodes]
        return Experience(rollout, seen, steps, forced, labelled, records)

    def _start(self, model: ActorCritic) -> bool:
        """Returns whether any saved episode was lost."""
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

    def _act(self, model: ActorCritic, step: int, notes: _Notes) -> list[tuple[int, int, Record]]:
        assert self._envs
        config, slots = self.config, self._slots
        # Drawn for all environments and then sliced, to be the same for any number of processes.
        rng, shape = rng_for(config.seed, "actions", step), (config.rollout_steps, config.envs)
        noises = self._distribution.noise(rng, *shape, config.spaces.actions)[:, slots]
        may_force = rng.random(shape)[:, slots] < teacher_forcing(config, step)
        labels = np.zeros((len(slots), config.spaces.actions), np.float32)
        has_label = is_forced = np.zeros(len(slots), bool)

        for time, noise in enumerate(noises):
            require_finite(self._seen, config.env)
            choices, values, self._state = model.step(self._seen, self._state, self._starts)
            actions = self._distribution.sample(choices, noise)
            if config.needs_expert:
                labels, has_label = self._labels()
                is_forced = has_label & may_force[time]
                actions[is_forced] = self._distribution.follow(labels, noise)[is_forced]
            transition = self._envs.step(actions)

            ended = np.zeros(len(slots), bool)
            ended[[*transition.records]] = True
            self._discounted = config.gamma * self._discounted * ~self._starts + transition.rewards
            notes.observations.append(self._seen)
            notes.add(starts=self._starts, choices=choices, values=values, actions=actions)
            notes.add(rewards=transition.rewards, discounted=self._discounted, ended=ended)
            notes.add(is_real=transition.is_real, labels=labels)
            notes.add(taught=np.array([is_forced, has_label]))
            notes.episodes += [(time, slots[row], one) for row, one in transition.records.items()]
            if rows := [*transition.cut_short]:
                last = require_finite(stack([*transition.cut_short.values()]), config.env)
                _, worth, _ = model.step(last, self._state[rows], np.zeros(len(rows), bool))
                notes.last_values += zip([time] * len(rows), rows, worth, strict=True)
            self._seen, self._starts = transition.observations, transition.starts
        require_finite(self._seen, config.env)
        return notes.episodes

    def _labels(self) -> tuple[np.ndarray, np.ndarray]:
        assert isinstance(self._envs, SeededEnvs)
        advice = self._envs.advise()
        blank = np.zeros(self.config.spaces.actions, np.float32)
        labels = np.array([blank if label is None else label for label in advice])
        return labels, np.array([label is not None for label in advice])

    def _assemble(
        self,
        model: ActorCritic,
        state: Tensor,
        observations: Observations,
        rows: dict[str, np.ndarray],
        last_values: list[tuple[int, int, float]],
    ) -> Rollout:
        config, values, real = self.config, rows["values"], rows["is_real"]
        is_forced, has_label = rows["taught"].swapaxes(0, 1)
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
        own = real & ~is_forced
        standardised = standardise(advantages, own) if config.normalise_advantages else advantages

        choices, actions = torch.from_numpy(rows["choices"]), torch.from_numpy(rows["actions"])
        numbers = {"values": values, "returns": advantages + values, "labels": rows["labels"]}
        numbers |= {"advantages": advantages, "standardised": standardised}
        numbers |= {"real": real, "own": own, "labelled": has_label}
        return Rollout(
            observations={name: torch.from_numpy(one) for name, one in observations.items()},
            state=state[None],
            starts=torch.from_numpy(rows["starts"]),
            actions=actions,
            log_probs=self._distribution.log_prob(choices, actions),
            **{name: torch.from_numpy(one.astype(np.float32)) for name, one in numbers.items()},
        ).map(lambda tensor: tensor.to(state.device))

    def state_dict(self) -> dict[str, Any]:
        if self._envs is None:
            return self._saved
        own = self._state.cpu(), torch.tensor(self._starts), torch.tensor(self._discounted)
        state, starts, discounted = map(torch.cat, zip(*distributed.all_gather(own), strict=True))
        envs = distributed.on_all_processes(self._envs.state)
        return {"envs": envs, "state": state, "starts": starts, "discounted": discounted}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state

    def close(self) -> None:
        if self._envs:
            self._envs.close()

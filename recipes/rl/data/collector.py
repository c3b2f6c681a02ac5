"""Collecting rollouts, and saving the episodes in progress so that a run resumes exactly."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recipes.rl.config import Config
from recipes.rl.data.rollouts import Rollout, local_slots, standardise
from recipes.rl.envs.guard import require_valid
from recipes.rl.envs.native import NativeEnvs
from recipes.rl.envs.pools import expert_labels
from recipes.rl.envs.sampler import Record, Sampler
from recipes.rl.envs.seeded import SeededEnvs
from recipes.rl.networks.actor_critic import ActorCritic
from recipes.rl.networks.distributions import distribution_for
from recipes.rl.networks.encoders import LIMIT
from recipes.rl.spaces import Observations, stack
from toolkit import distributed, logger
from toolkit.data import rng_for

Columns = dict[str, np.ndarray]
"""The values of a step by name, with a row for each environment, or a stack of such steps."""


@dataclass
class Experience:
    """What one process collected. The step count and the episodes are those of all processes."""

    rollout: Rollout
    """The steps as tensors. Their advantages and returns are zero until `with_advantages`."""
    columns: Columns
    seen: Observations
    """The observations of the real steps, for the normalisers."""
    steps: int
    forced: int
    labelled: int
    episodes: list[Record]

    @property
    def trace(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Each step's reward, its value, the next value, and whether it ended an episode."""
        columns = self.columns
        return columns["rewards"], columns["values"], columns["next_values"], columns["ended"]

    def with_advantages(self, advantages: np.ndarray, config: Config) -> Rollout:
        """Return the rollout with these advantages. Every process must call it."""
        standardised = advantages
        if config.normalise_advantages:
            standardised = standardise(advantages, self.columns["on_policy"])
        stacked = np.stack([advantages, standardised, advantages + self.columns["values"]])
        raw, scaled, returns = torch.from_numpy(stacked).float().to(self.rollout.state.device)
        return replace(self.rollout, advantages=raw, standardised=scaled, returns=returns)

    def to_log(self, losses: dict[str, Tensor], config: Config) -> dict[str, float]:
        """Return the losses of an update on these steps, and the share that the expert took."""
        values = {name: loss.item() for name, loss in losses.items()}
        if not self.labelled:
            values.pop("imitation", None)
        if config.teacher_forcing:
            values["teacher_ratio"] = self.forced / self.steps
        return values


class Collector:
    """This process's training environments, which start at the first `collect`.

    `make` builds a `Sampler` or a stand-in for one. By default it opens the config's environment.
    """

    def __init__(self, config: Config, make: Callable[[], Any] | None = None) -> None:
        self.config = config
        self._make = make or functools.partial(Sampler, config)
        self._distribution = distribution_for(config.spaces)
        self._envs: SeededEnvs | NativeEnvs | None = None
        self._saved: dict[str, Any] = {}

    def collect(self, model: ActorCritic, step: int) -> Experience:
        """Collect the rollout that follows `step`. Every process must call it."""
        if self._envs is None and any(distributed.on_all_processes(lambda: self._start(model))):
            logger.warning(
                f"the environment {self.config.env} could not be brought back to where it was. "
                "Going on with fresh episodes, so the run is no longer bit-identical"
            )
        state = self._state
        history: list[tuple[Observations, Columns]] = []
        # `on_all_processes` lets a broken environment on one process stop them all.
        finished = distributed.on_all_processes(lambda: self._act(model, step, history))
        records = [record for _, record in sorted(chain(*finished))]

        observations, rows = map(stack, zip(*history, strict=True))
        rollout = self._assemble(model, state, observations, rows)
        real = rows["is_real"]
        counts = distributed.all_gather([real.sum(), rows["forced"].sum(), rows["labelled"].sum()])
        steps, forced, labelled = np.sum(counts, 0).tolist()
        seen = {name: array[real] for name, array in observations.items()}
        return Experience(rollout, rows, seen, steps, forced, labelled, records)

    def _start(self, model: ActorCritic) -> bool:
        """Open the environments. Return whether any saved episode could not be restored."""
        config, saved = self.config, self._saved
        slots = self._slots = local_slots(config.envs)
        envs = NativeEnvs(config, slots) if config.native else SeededEnvs(config, slots, self._make)
        self._envs = envs
        self._seen, self._starts = envs.start(saved.get("envs"))
        self._state, self._discounted = model.blank_state(len(slots)), np.zeros(len(slots))
        if not saved:
            return False
        is_fresh = self._starts
        self._state.copy_(saved["state"][slots])
        self._starts = saved["starts"][slots].numpy() | is_fresh
        self._discounted = saved["discounted"][slots].numpy() * ~is_fresh
        return bool(is_fresh.any())

    def _act(
        self, model: ActorCritic, step: int, history: list[tuple[Observations, Columns]]
    ) -> list[tuple[tuple[int, int], Record]]:
        """Fill `history` with a rollout. Return the finished episodes, by time and slot."""
        assert self._envs
        config, slots = self.config, self._slots
        # Noise is drawn for all environments, so that it is the same for any number of processes.
        rng, shape = rng_for(config.seed, "actions", step), (config.rollout_steps, config.envs)
        noises = self._distribution.noise(rng, *shape, config.spaces.actions)[:, slots]
        may_force = rng.random(shape)[:, slots] < config.teacher_probability(step)
        labels = np.zeros((len(slots), config.spaces.actions), np.float32)
        labelled = forced = np.zeros(len(slots), bool)
        episodes = []

        for time, noise in enumerate(noises):
            require_valid(self._seen, config)
            params, values, self._state = model.step(self._seen, self._state, self._starts)
            actions = self._distribution.sample(params, noise)
            if config.needs_expert:
                assert isinstance(self._envs, SeededEnvs)
                labels, labelled = expert_labels(self._envs.pool, slots, config)
                forced = labelled & may_force[time]
                actions[forced] = self._distribution.sample_label(labels, noise)[forced]
            transition = self._envs.step(actions)

            ended = np.zeros(len(slots), bool)
            ended[[*transition.records]] = True
            self._discounted = config.gamma * self._discounted * ~self._starts + transition.rewards
            episodes += [((time, slots[row]), end) for row, end in transition.records.items()]
            # A truncated episode bootstraps from its last observation, and a terminated one from 0.
            final_values = np.zeros_like(values)
            if rows := [*transition.last_seen]:
                last = require_valid(stack([*transition.last_seen.values()]), config)
                no_starts = np.zeros(len(rows), bool)
                _, final_values[rows], _ = model.step(last, self._state[rows], no_starts)
            columns = {"params": params, "values": values, "actions": actions, "ended": ended}
            columns |= {"starts": self._starts, "discounted": self._discounted}
            columns |= {"rewards": transition.rewards, "is_real": transition.is_real}
            columns |= {"labels": labels, "forced": forced, "labelled": labelled}
            history.append((self._seen, columns | {"final_values": final_values}))
            self._seen, self._starts = transition.observations, transition.starts
        require_valid(self._seen, config)
        return episodes

    def _assemble(
        self, model: ActorCritic, state: Tensor, observations: Observations, rows: Columns
    ) -> Rollout:
        """Complete `rows`, and return them as tensors. `state` is the memory at their start."""
        config, values, real = self.config, rows["values"], rows["is_real"]
        if model.returns and config.live_losses.keys() != {"imitation"}:
            model.returns.observe(rows["discounted"][real])
            rows["rewards"] = (rows["rewards"] / float(model.returns.std)).clip(-LIMIT, LIMIT)

        _, following, _ = model.step(self._seen, self._state, self._starts)
        next_values = np.concatenate([values[1:], following[None]])
        rows["next_values"] = np.where(rows["ended"], rows["final_values"], next_values)
        rows["on_policy"] = on_policy = real & ~rows["forced"]

        params, actions = torch.from_numpy(rows["params"]), torch.from_numpy(rows["actions"])
        numbers = {"values": values, "labels": rows["labels"]}
        numbers |= dict.fromkeys(["returns", "advantages", "standardised"], 0 * values)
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

"""A rollout, its advantages, and its division into minibatches."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from recipes.rl.config import Config
from recipes.rl.networks.encoders import global_moments
from toolkit import distributed, require
from toolkit.data import rng_for
from toolkit.distributed import sum_over_processes


@dataclass
class Rollout:
    """This process's part of the experience. Tensors are `[time, environments, ...]`."""

    observations: dict[str, Tensor]
    state: Tensor
    """The memory before the first step, with a time axis of length 1."""
    starts: Tensor
    """Whether each step is the first of an episode."""
    actions: Tensor
    log_probs: Tensor
    values: Tensor
    returns: Tensor
    advantages: Tensor
    standardised: Tensor
    """The advantages that PPO uses. They are standardised unless the config turns that off."""
    labels: Tensor
    real: Tensor
    """Each step's weight in a loss. It is 0 where the environment only reset."""
    on_policy: Tensor
    """The weights of `real`, which are also 0 where the expert acted instead of the policy."""
    labelled: Tensor
    """The weights of `real`, which are also 0 where the expert had no label."""

    def map(self, function: Callable[[Tensor], Tensor]) -> "Rollout":
        """Return a rollout with `function` applied to every tensor."""
        _, *tensors = vars(self).values()
        observations = {name: function(tensor) for name, tensor in self.observations.items()}
        return Rollout(observations, *map(function, tensors))

    def __len__(self) -> int:
        return self.starts.shape[1]

    def __getitem__(self, columns: slice) -> "Rollout":
        return self.map(lambda tensor: tensor[:, columns])


def estimate_advantages(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    ended: np.ndarray,
    gamma: float,
    gae_lambda: float,
) -> np.ndarray:
    """Return generalised advantage estimates (Schulman et al. 2016), `[time, environments]`.

    `next_values` holds the value of what each step led to, which is 0 after a termination.
    """
    advantages = rewards + gamma * next_values - values
    carried = gamma * gae_lambda * ~ended
    for step in reversed(range(len(rewards) - 1)):
        advantages[step] += carried[step] * advantages[step + 1]
    return advantages


def standardise(advantages: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """Standardise by the mean and sample deviation of the `counted` steps of every process."""
    count, mean, variance = global_moments(advantages[counted])
    if count < 2:
        return advantages
    return (advantages - mean) / (np.sqrt(variance * count / (count - 1)) + 1e-5)


def local_slots(envs: int) -> range:
    """Return this process's share of the environments."""
    rank, count = distributed.rank(), distributed.world_size()
    require(envs >= count, f"{count} processes cannot share {envs} environments; raise --envs")
    return range(envs * rank // count, envs * (rank + 1) // count)


def _in_columns(rollout: Rollout, config: Config) -> Rollout:
    """Make each column a unit of sampling: an environment if there is memory, else one step."""
    if config.network.memory != "none":
        return rollout
    state = rollout.state.new_zeros(*rollout.starts.shape, 0)
    return dataclasses.replace(rollout, state=state).map(lambda tensor: tensor.flatten(0, 1)[None])


def minibatches(rollout: Rollout, config: Config, step: int) -> Iterator[Rollout]:
    """Yield this process's part of each minibatch of every epoch.

    The shuffle covers all processes, so a minibatch is the same for any number of them. Weighted
    sums, averaged over processes and micro-batches, are means over the whole minibatch.
    """
    rollout = _in_columns(rollout, config)
    slots, width = local_slots(config.envs), len(rollout)
    local = np.full((width // len(slots), config.envs), -1)
    local[:, slots] = np.arange(width).reshape(-1, len(slots))
    count = min(max(config.envs * config.rollout_steps // config.batch_size, 1), local.size)
    shares = distributed.world_size() * config.accumulate

    def local_part(group: np.ndarray) -> Rollout:
        members = group[group >= 0]
        # Zero-weight padding evens out the micro-batches, and lets a process that drew no
        # column still take part in the gradient all-reduce.
        padding = -len(members) % config.accumulate if len(members) else config.accumulate
        padded = torch.from_numpy(np.append(members, np.zeros(padding, int)))
        columns = padded.to(rollout.starts.device, non_blocking=rollout.starts.is_cuda)
        batch = rollout.map(lambda tensor: tensor.index_select(1, columns))
        weights = torch.stack([batch.real, batch.on_policy, batch.labelled])
        if padding:
            weights[..., -padding:] = 0
        totals = sum_over_processes(weights.sum((1, 2), keepdim=True)).clamp(min=1)
        batch.real, batch.on_policy, batch.labelled = weights * (shares / totals)
        return batch

    if count == 1:
        return itertools.repeat(local_part(local.ravel()), config.epochs)
    rng = rng_for(config.seed, "minibatches", step)
    orders = (rng.permutation(local.ravel()) for _ in range(config.epochs))
    return (local_part(group) for order in orders for group in np.array_split(order, count))

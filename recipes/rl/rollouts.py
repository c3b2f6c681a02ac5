"""A stretch of experience, and its division into minibatches."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from recipes.rl.config import Config
from recipes.rl.networks.actor_critic import ActorCritic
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
    actions: Tensor
    log_probs: Tensor
    values: Tensor
    returns: Tensor
    advantages: Tensor
    standardised: Tensor
    """The advantages as PPO takes them."""
    labels: Tensor
    real: Tensor
    """Each step's weight in a loss: 0 where the environment only reset."""
    own: Tensor
    """The same, and 0 where the expert acted."""
    labelled: Tensor
    """The same, and 0 where the expert had no label."""

    def map(self, function: Callable[[Tensor], Tensor]) -> "Rollout":
        tensors = dict(vars(self))
        observations = {name: function(one) for name, one in tensors.pop("observations").items()}
        return Rollout(observations, *map(function, tensors.values()))

    def __len__(self) -> int:
        return self.starts.shape[1]

    def __getitem__(self, columns: slice) -> "Rollout":
        return self.map(lambda tensor: tensor[:, columns])


def own_slots(envs: int) -> range:
    """This process's share of the environments."""
    rank, count = distributed.rank(), distributed.world_size()
    require(envs >= count, f"{count} processes cannot share {envs} environments; raise --envs")
    return range(envs * rank // count, envs * (rank + 1) // count)


def _in_columns(rollout: Rollout, config: Config) -> Rollout:
    """What minibatches are drawn from: whole environments with memory, else single steps."""
    if config.network.memory != "none":
        return rollout
    state = rollout.state.new_zeros(*rollout.starts.shape, 0)
    return dataclasses.replace(rollout, state=state).map(lambda one: one.flatten(0, 1)[None])


def minibatches(rollout: Rollout, config: Config, step: int) -> Iterator[Rollout]:
    """This process's part of each minibatch of every epoch.

    The shuffle covers all processes, so a minibatch is the same for any number of them. Weighted
    sums, averaged over processes and micro-batches, are means over the whole minibatch.
    """
    rollout = _in_columns(rollout, config)
    slots, width = own_slots(config.envs), len(rollout)
    local = np.full((width // len(slots), config.envs), -1)
    local[:, slots] = np.arange(width).reshape(-1, len(slots))
    count = min(max(config.envs * config.rollout_steps // config.batch_size, 1), local.size)
    shares = distributed.world_size() * config.accumulate

    def own_part(group: np.ndarray) -> Rollout:
        own = group[group >= 0]
        # Weightless copies fill the micro-batches, and keep a process with no column in step.
        padding = -len(own) % config.accumulate if len(own) else config.accumulate
        padded = torch.from_numpy(np.append(own, np.zeros(padding, int)))
        columns = padded.to(rollout.starts.device, non_blocking=True)
        batch = rollout.map(lambda tensor: tensor.index_select(1, columns))
        weights = torch.stack([batch.real, batch.own, batch.labelled])
        if padding:
            weights[..., -padding:] = 0
        totals = sum_over_processes(weights.sum((1, 2), keepdim=True)).clamp(min=1)
        batch.real, batch.own, batch.labelled = weights * (shares / totals)
        return batch

    if count == 1:
        return itertools.repeat(own_part(local.ravel()), config.epochs)
    rng = rng_for(config.seed, "minibatches", step)
    orders = (rng.permutation(local.ravel()) for _ in range(config.epochs))
    return (own_part(group) for order in orders for group in np.array_split(order, count))


def made_up_rollout(config: Config, model: ActorCritic) -> Rollout:
    """Random experience of the right shapes, on the model's device, for timing an update."""
    spaces, shape = config.spaces, (config.rollout_steps, len(own_slots(config.envs)))
    labels = torch.randn(*shape, spaces.actions).softmax(-1)
    state = model.blank_state(shape[1])[None]
    return Rollout(
        observations={name: torch.from_numpy(one) for name, one in spaces.blank(*shape).items()},
        state=state,
        starts=torch.rand(shape) < 0.05,
        actions=labels if spaces.is_continuous else labels.argmax(-1),
        log_probs=-torch.rand(shape),
        labels=labels,
        **{
            name: torch.randn(shape) for name in ("values", "returns", "advantages", "standardised")
        },
        **{name: torch.ones(shape) for name in ("real", "own", "labelled")},
    ).map(lambda tensor: tensor.to(state.device))

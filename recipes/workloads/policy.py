"""A policy, timed without its environment, which only supplies the shapes and one rollout."""

from contextlib import closing
from functools import partial

import torch
from accelerate.utils import send_to_device
from torch import nn

from recipes.policy import Config, build, update
from recipes.rl.data.collector import Collector
from recipes.rl.data.rollouts import estimate_advantages
from recipes.rl.envs.probing import with_spaces
from recipes.rl.networks.actor_critic import ActorCritic
from recipes.workloads import Workload
from toolkit import Run

__all__ = ["Config", "inference", "training"]
IN_USE = {"precision": "fp32", "compile": False}  # `Policy` runs with these settings.


def inference(run: Run[Config], batch_size: int) -> Workload:
    config = with_spaces(run.config)
    network = ActorCritic(config.spaces, config.network).to(run.device)
    seen = {name: torch.from_numpy(x) for name, x in config.spaces.blank(1, batch_size).items()}
    starts = torch.zeros(1, batch_size, dtype=torch.bool)
    inputs = send_to_device((seen, network.blank_state(batch_size), starts), run.device)
    return Workload(partial(network, *inputs), network, _parts(network), f"a step of {config.env}")


def training(run: Run[Config], batch_size: int) -> Workload:
    """Return one update, which is every epoch over a rollout. The rollout is its batch."""
    config = with_spaces(run.config)
    model, optimizer = build(config, run)
    network = run.accelerator.unwrap_model(model)
    with closing(Collector(config)) as collector:
        experience = collector.collect(network, 0)
    advantages = estimate_advantages(*experience.trace, config.gamma, config.gae_lambda)
    rollout = experience.with_advantages(advantages, config)
    return Workload(
        partial(update, model, optimizer, rollout, run.accelerator, config, 0),
        network,
        _parts(network),
        f"a step of {config.env}, in {config.epochs} epochs",
        [optimizer],
        samples=rollout.starts.numel(),
    )


def _parts(network: ActorCritic) -> dict[str, nn.Module]:
    parts = {f"{name} encoder": network.encoders[n] for n, name in enumerate(network.names)}
    if network.memory:
        parts["memory"] = network.memory
    return {**parts, "actor and critic": network.twins}

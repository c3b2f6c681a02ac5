"""Using a trained policy: acting with it, and exporting it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recipes.rl.config import Config
from recipes.rl.networks.actor_critic import ActorCritic
from recipes.rl.networks.distributions import distribution_for
from recipes.rl.spaces import Misbehaved, stack
from toolkit import UserError, require
from toolkit.checkpoint import SavedModel, export_folder, export_onnx, find_model, load_weights
from toolkit.data import rng_for


def find_policy(model: str | Path) -> SavedModel:
    found = find_model(model)
    if not isinstance(found, SavedModel):
        raise UserError(f"{model} is not a run, a checkpoint or an exported policy")
    require(
        found.recipe == Config.recipe,
        f"{model} is a model of the {found.recipe} recipe, not a policy",
    )
    return found


def load_network(saved: SavedModel) -> tuple[ActorCritic, Config]:
    """Needs no environment, and imports nothing that the model's config names."""
    config = saved.config(Config)
    network = ActorCritic(config.spaces, config.network)
    load_weights(network, saved.weights("model"), saved.folder)
    return network.eval().requires_grad_(False), config


class Policy:
    """A trained policy for one environment at a time. Call `reset` before each episode.

    `model` is a run folder, a checkpoint, an exported folder or a Hub id. `greedy` defaults to
    how the policy was validated.
    """

    def __init__(
        self, model: str | Path, *, greedy: bool | None = None, device: str = "cpu"
    ) -> None:
        network, config = load_network(find_policy(model))
        self._network, self._spaces = network.to(device), config.spaces
        self._is_greedy = config.greedy if greedy is None else greedy
        self._rng = np.random.default_rng()
        self.reset()

    def reset(self, seed: int | None = None) -> None:
        """Forget the last episode. A seed fixes the draws, as it does for a test task."""
        self._state = self._network.blank_state(1)
        if seed is not None:
            self._rng = rng_for(seed, "actions")

    def act(self, observation: Any, info: Mapping[str, Any] | None = None) -> Any:
        """The action for an observation. Pass `info` if the action mask is in it."""
        spaces, distribution = self._spaces, distribution_for(self._spaces)
        try:
            seen = stack([spaces.read(observation, info or {})])
        except Misbehaved as error:
            raise UserError(f"the environment {error}") from None
        choices, _, self._state = self._network.step(seen, self._state, np.zeros(1, bool))
        noise = distribution.noise(self._rng, spaces.actions) * (not self._is_greedy)
        return spaces.for_env(distribution.sample(choices[0], noise).tolist())


class _OneStep(nn.Module):
    """The network for a single step, with one argument for each input and then any memory."""

    def __init__(self, network: ActorCritic, names: list[str]) -> None:
        super().__init__()
        self.network, self.names = network, names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        observations = {name: one[None] for name, one in zip(self.names, inputs, strict=False)}
        starts = inputs[0].new_zeros((1, inputs[0].shape[0]), dtype=torch.bool)
        choices, values, state = self.network(observations, inputs[-1], starts)
        return (choices[0], values[0], state) if self.network.memory else (choices[0], values[0])


def export(saved: SavedModel, out: Path) -> None:
    network, config = load_network(saved)
    if out.suffix.lower() != ".onnx":
        step = saved.manifest["step"]
        export_folder(out, config, {"model": network}, _card(config, step), step)
        return
    examples = [_example(network, config, count) for count in (2, 1, 5)]
    module = _OneStep(network, list(config.spaces.blank(1)))
    outputs = ["choices", "value", "next_memory"][: 3 if network.memory else 2]
    batch = {0: torch.export.Dim.DYNAMIC}
    export_onnx(out, module, examples, outputs, {"inputs": (batch,) * len(examples[0])})


def _example(network: ActorCritic, config: Config, count: int) -> dict[str, Tensor]:
    rng, example = rng_for(0, "example", count), config.spaces.blank(count)
    for name, source in config.spaces.inputs.items():
        ranges: dict[str, Any] = {"codes": source.sizes, "pixels": 256}
        values = rng.integers(ranges.get(source.kind, 2), size=example[name].shape)
        example[name][:] = values + (source.starts or 0)
    tensors = {name: torch.from_numpy(values) for name, values in example.items()}
    return tensors | ({"memory": network.blank_state(count) + 0.1} if network.memory else {})


def _card(config: Config, step: int) -> str:
    return f"""---
library_name: steadyloop
pipeline_tag: reinforcement-learning
---

# A policy for {config.env}

Trained with Steadyloop, and saved at step {step:,}. `config.yml` holds its settings.

```python
from recipes.rl import Policy

policy = Policy("this folder")
action = policy.act(observation, info)
```
"""

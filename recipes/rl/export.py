"""Writing a trained policy as a model folder or an ONNX file."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from recipes.rl.config import Config
from recipes.rl.loading import load_network
from recipes.rl.networks.actor_critic import ActorCritic
from toolkit.checkpoint import SavedModel, export_folder, export_onnx
from toolkit.data import rng_for

# These settings hold text, and the environment or the network cannot be built without them.
_NEEDED = ("env", "env_kwargs", "observe", "spaces", "network.encoder")


class _SingleStep(nn.Module):
    """The network for a single step, with one argument for each input and then any memory."""

    def __init__(self, network: ActorCritic, names: list[str]) -> None:
        super().__init__()
        self.network, self.names = network, names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        observations = {name: x[None] for name, x in zip(self.names, inputs, strict=False)}
        starts = inputs[0].new_zeros((1, inputs[0].shape[0]), dtype=torch.bool)
        dist_params, values, state = self.network(observations, inputs[-1], starts)
        outputs = dist_params[0], values[0]
        return (*outputs, state) if self.network.memory else outputs


def export(
    model: SavedModel, out: Path, encoder: str | None = None, *, overwrite: bool = False
) -> None:
    """Write a model folder, or one step of the network as ONNX if `out` ends in .onnx."""
    network, config = load_network(model, encoder)
    options: dict[str, Any] = {"source": model, "overwrite": overwrite}
    if out.suffix.lower() != ".onnx":
        config.teacher_forcing = []  # It needs the expert, which is left out.
        export_folder(out, config, {"model": network}, _card(config), keep=_NEEDED, **options)
        return
    examples = [_example(network, config, count) for count in (2, 1, 5)]
    module = _SingleStep(network, list(config.spaces.blank(1)))
    # The output "choices" holds the action distribution's parameters.
    outputs = ["choices", "value", "next_memory"][: 3 if network.memory else 2]
    batch = {0: torch.export.Dim.DYNAMIC}
    export_onnx(out, module, examples, outputs, {"inputs": (batch,) * len(examples[0])}, **options)


def _example(network: ActorCritic, config: Config, count: int) -> dict[str, Tensor]:
    """Return a batch of `count` random inputs, each within its space."""
    rng, example = rng_for(0, "example", count), config.spaces.blank(count)
    for name, source in config.spaces.inputs.items():
        ranges: dict[str, Any] = {"codes": source.sizes, "pixels": 256}
        values = rng.integers(ranges.get(source.kind, 2), size=example[name].shape)
        example[name][:] = values + (source.starts or 0)
    tensors = {name: torch.from_numpy(values) for name, values in example.items()}
    return tensors | ({"memory": network.blank_state(count) + 0.1} if network.memory else {})


def _card(config: Config) -> str:
    encoder = f", encoder={config.network.encoder!r}" if config.network.encoder else ""
    reward = ", reward" * config.network.last_reward
    return f"""---
library_name: steadyloop
pipeline_tag: reinforcement-learning
---

# A policy for {config.env}

`config.yml` holds its settings, with any arguments of the environment.

```python
from recipes.rl import Policy

policy = Policy.load("this folder"{encoder})
action = policy.act(observation, info{reward})
```
"""

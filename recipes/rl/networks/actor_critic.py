"""The policy: encoders chosen by the spaces, optional memory, an actor and a critic."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recipes.rl.config import Network
from recipes.rl.networks.distributions import build_head
from recipes.rl.networks.encoders import build_encoder
from recipes.rl.networks.memory import Memory
from recipes.rl.networks.normalisers import Normaliser
from recipes.rl.networks.twins import TwinPerceptrons
from recipes.rl.networks.user_code import AuxiliaryLoss, user_encoder
from recipes.rl.spaces import MASK, Observations, Spaces


class ActorCritic(nn.Module):
    def __init__(self, spaces: Spaces, network: Network) -> None:
        super().__init__()
        self.names = list(spaces.inputs)
        custom = {
            name: user_encoder(network.encoder, name, source) if network.encoder else None
            for name, source in spaces.inputs.items()
        }
        encoders = [custom[name] or build_encoder(spaces.inputs[name], network) for name in custom]
        self.encoders = nn.ModuleList(encoder for encoder, _ in encoders)
        width = sum(features for _, features in encoders)
        self.memory = None
        if network.memory != "none":
            self.memory = Memory(network.memory, width, network.memory_size)
            width = network.memory_size
        self.twins = TwinPerceptrons(width, *network.hidden, spaces.actions)
        self.head = build_head(spaces, network.log_std)
        self.returns = Normaliser() if network.normalise_rewards else None
        # A user's encoder keeps its weights, which may be pretrained.
        kept = {
            layer for encoder, _ in filter(None, custom.values()) for layer in encoder.modules()
        }
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer not in kept:
                nn.init.orthogonal_(layer.weight, 2**0.5)
                nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
        self.auxiliary = None
        if network.auxiliary_loss:
            self.auxiliary = AuxiliaryLoss(network.auxiliary_loss, width, spaces)

    def forward(
        self, observations: Mapping[str, Tensor], state: Tensor, starts: Tensor, batch: Any = None
    ) -> tuple[Tensor, ...]:
        """Returns the action distribution's parameters, the values and the next recurrent state.

        Every tensor but the state is `[time, environments, ...]`. Given the `Rollout` as `batch`,
        it also returns any auxiliary loss: DDP trains only the weights that a forward pass reaches.
        """
        features = self.encode(observations)
        # Only the encoders use half precision, whose rounding would show in probability ratios.
        device = features.device.type
        is_autocast = torch.is_autocast_enabled(device)
        with torch.autocast(device, enabled=False) if is_autocast else nullcontext():
            if self.memory:
                features, state = self.memory(features.unflatten(0, starts.shape), state, starts)
                features = features.flatten(0, 1)
            outputs, values = self.twins(features)
            dist_params = self.head(outputs.view(*starts.shape, -1), observations.get(MASK))
            results = dist_params, values.view(starts.shape), state
            if batch is None or not self.auxiliary:
                return results
            return *results, self.auxiliary(features.unflatten(0, starts.shape), batch)

    def encode(self, observations: Mapping[str, Tensor]) -> Tensor:
        """All inputs' features, `[time × environments, features]`."""
        parts = [
            encoder(observations[name].flatten(0, 1)).float()
            for name, encoder in zip(self.names, self.encoders, strict=True)
        ]
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0]

    def blank_state(self, count: int) -> Tensor:
        weight = next(self.twins.parameters())
        return weight.new_zeros(count, self.memory.state_size if self.memory else 0)

    @torch.inference_mode()
    def step(
        self, observations: Observations, state: Tensor, starts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Tensor]:
        """One time step, with NumPy inputs and outputs. The state stays on the device."""
        device = state.device
        inputs = {
            name: torch.from_numpy(array[None]).to(device) for name, array in observations.items()
        }
        dist_params, values, state = self(inputs, state, torch.from_numpy(starts[None]).to(device))
        return dist_params.cpu().numpy()[0], values.cpu().numpy()[0], state

    def observe(self, observations: Observations) -> None:
        """Update the observation normalisers. Every process must call it."""
        for name, encoder in zip(self.names, self.encoders, strict=True):
            for normaliser in encoder.modules():
                if isinstance(normaliser, Normaliser):
                    normaliser.observe(observations[name])

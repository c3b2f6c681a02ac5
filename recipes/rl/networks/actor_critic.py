"""The policy: encoders chosen by the spaces, optional memory, an actor and a critic."""

import itertools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn

from recipes.rl.config import Network
from recipes.rl.envs.guard import blamed
from recipes.rl.networks.distributions import build_head
from recipes.rl.networks.encoders import Normaliser, build_encoder, user_encoder
from recipes.rl.spaces import MASK, Observations, Spaces
from toolkit import require
from toolkit.config import import_user_callable


class ActorCritic(nn.Module):
    """The whole policy, with the normalisers of its observations and rewards."""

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
        kept = {layer for made in custom.values() if made for layer in made[0].modules()}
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
        """Return the action distribution's parameters, the values and the next recurrent state.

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
        """Return all inputs' features, `[time × environments, features]`."""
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
        """Run one time step, with NumPy inputs and outputs. The state stays on the device."""
        device = state.device
        inputs = {name: torch.from_numpy(x[None]).to(device) for name, x in observations.items()}
        dist_params, values, state = self(inputs, state, torch.from_numpy(starts[None]).to(device))
        return dist_params.cpu().numpy()[0], values.cpu().numpy()[0], state

    def observe(self, observations: Observations) -> None:
        """Update the observation normalisers. Every process must call it."""
        for name, encoder in zip(self.names, self.encoders, strict=True):
            for normaliser in encoder.modules():
                if isinstance(normaliser, Normaliser):
                    normaliser.observe(observations[name])


class Memory(nn.Module):
    """A GRU or an LSTM. Its whole state is one tensor, `[environments, state_size]`."""

    def __init__(self, kind: str, features: int, size: int) -> None:
        super().__init__()
        self.narrow = nn.Sequential(nn.Linear(features, size), nn.Tanh())
        self.is_lstm = kind == "lstm"
        self.rnn = nn.LSTM(size, size) if self.is_lstm else nn.GRU(size, size)
        self.state_size = 2 * size if self.is_lstm else size
        for name, parameter in self.rnn.named_parameters():
            (nn.init.orthogonal_ if name.startswith("weight") else nn.init.zeros_)(parameter)

    def forward(self, features: Tensor, state: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs and the next state, which for several steps is `state` unchanged."""
        features, kept = self.narrow(features), state * ~starts[0, :, None]
        if len(features) > 1:
            return self._replay(features, kept, starts), state
        # A cell is faster for one step, but would bypass the `forward` of any other class.
        if type(self.rnn) is nn.LSTM:
            hidden, cell = torch.lstm_cell(features[0], kept.chunk(2, -1), *self.rnn.parameters())
            return hidden[None], torch.cat([hidden, cell], -1)
        if type(self.rnn) is nn.GRU:
            hidden = torch.gru_cell(features[0], kept, *self.rnn.parameters())
            return hidden[None], hidden
        outputs, last = self._run_rnn(features, kept[None])
        return outputs, (torch.cat(last, -1) if self.is_lstm else last)[0]

    def _run_rnn(self, sequences: Tensor, state: Tensor) -> tuple[Tensor, Any]:
        parts = [part.contiguous() for part in state.split(self.rnn.hidden_size, -1)]
        return self.rnn(sequences, tuple(parts) if self.is_lstm else parts[0])

    def _replay(self, features: Tensor, state: Tensor, starts: Tensor) -> Tensor:
        """Pad the episodes side by side, so that one RNN call covers all. This syncs the GPU."""
        steps = len(starts)
        cuts = torch.cat([torch.ones_like(starts[:1]), starts[1:]])
        cuts = rearrange(cuts, "time env -> (env time)")
        pieces = cuts.cumsum(0) - 1
        (firsts,) = cuts.nonzero(as_tuple=True)
        times = torch.arange(len(cuts), device=cuts.device) - firsts[pieces]

        padded = features.new_zeros(int(times.max()) + 1, len(firsts), features.shape[-1])
        padded[times, pieces] = rearrange(features, "time env size -> (env time) size")
        first = state.new_zeros(1, len(firsts), self.state_size)
        first[0, pieces[::steps]] = state
        outputs, _ = self._run_rnn(padded, first)
        return rearrange(outputs[times, pieces], "(env time) size -> time env size", time=steps)


class TwinPerceptrons(nn.Module):
    """Two tanh networks that share no weight, run as one batched matrix product per layer.

    At a policy's sizes an operation's overhead outweighs its arithmetic, so this is about twice as
    fast as two `nn.Sequential`s. The critic's value is the first of its outputs.
    """

    def __init__(self, *widths: int) -> None:
        super().__init__()
        shapes = list(itertools.pairwise(widths))
        for layer, (inputs, outputs) in enumerate(shapes, 1):
            # The actor starts close to uniform, and the critic at 0. Random values would give
            # advantages that lead the actor astray before it has met a sparse reward.
            gains = (0.01, 0.0) if layer == len(shapes) else (2**0.5, 2**0.5)
            weights = [nn.init.orthogonal_(torch.empty(outputs, inputs), gain) for gain in gains]
            self.register_parameter(f"weight{layer}", nn.Parameter(torch.stack(weights)))
            self.register_parameter(f"bias{layer}", nn.Parameter(torch.zeros(2, outputs, 1)))
        self._layers = [(f"bias{layer}", f"weight{layer}") for layer in range(1, len(widths))]

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        # Samples run along the last axis, where a layer with few outputs is several times faster.
        hidden = features.mT.expand(2, -1, -1)
        for layer, (bias, weight) in enumerate(self._layers):
            inputs = hidden.tanh_() if layer else hidden
            hidden = torch.baddbmm(getattr(self, bias), getattr(self, weight), inputs)
        actor, critic = hidden.unbind()
        return actor.mT, critic[0]


class AuxiliaryLoss(nn.Module):
    """A user's function, or a user's module class whose weights then train with the policy."""

    def __init__(self, name: str, features: int, spaces: Spaces) -> None:
        super().__init__()
        self._what = f"the auxiliary loss {name}"
        found: Any = import_user_callable(name, "the auxiliary loss")
        is_class = isinstance(found, type)
        with blamed(self._what):
            loss = found(features, spaces) if is_class else found
        self.loss: Callable[[Tensor, Any], Tensor] = loss

    def forward(self, features: Tensor, batch: Any) -> Tensor:
        """Return the mean over the minibatch's real steps, for any number of processes."""
        with blamed(self._what):
            losses = self.loss(features, batch)
        require(
            isinstance(losses, Tensor) and losses.shape == batch.real.shape,
            f"{self._what} must return a loss for each step, in the shape [time, environments]",
        )
        return (losses * batch.real).sum()

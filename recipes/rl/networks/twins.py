"""The actor's and the critic's perceptrons."""

import itertools

import torch
from torch import Tensor, nn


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

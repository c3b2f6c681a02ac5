"""Action distributions, as functions of one tensor of distribution parameters.

`torch.distributions` objects would cost more than a small policy's layers. Actions are drawn on
the host, from noise that the caller supplies, so that they depend on no global random state.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from recipes.rl.spaces import Spaces

# Finite, so that a forbidden action adds 0 × logit, not NaN, to an entropy.
_FORBIDDEN = -1e9
_HALF_LOG_TAU = math.log(math.tau) / 2
_UNBOUNDED = 1e30


class Categorical(nn.Module):
    """Its parameters are normalised logits (log-probabilities). A label is a distribution too."""

    def forward(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return (outputs if mask is None else outputs.where(mask, _FORBIDDEN)).log_softmax(-1)

    @staticmethod
    def log_prob(logits: Tensor, actions: Tensor) -> Tensor:
        return logits.gather(-1, actions[..., None]).squeeze(-1)

    @staticmethod
    def entropy(logits: Tensor) -> Tensor:
        return -(logits.exp() * logits).sum(-1)

    @staticmethod
    def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
        return -(labels * logits).sum(-1)

    @staticmethod
    def noise(rng: np.random.Generator, *shape: int) -> np.ndarray:
        return rng.gumbel(size=shape)

    @staticmethod
    def sample(logits: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """With zero noise, the likeliest action."""
        return (logits + noise).argmax(-1)

    @staticmethod
    def sample_label(labels: np.ndarray, noise: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return (np.log(labels) + noise).argmax(-1)


class Gaussian(nn.Module):
    """Its parameters are the means, then the log standard deviations, in the environment's units.

    A label is an action. Probabilities are joint, over all of an action's dimensions.
    """

    centre: Tensor
    radius: Tensor

    def __init__(self, spaces: Spaces, log_std: float) -> None:
        super().__init__()
        low, high = torch.tensor(spaces.low), torch.tensor(spaces.high)
        has_range = (low > -_UNBOUNDED) & (high < _UNBOUNDED) & (low < high)
        self.register_buffer("centre", ((low + high) / 2).where(has_range, 0))
        self.register_buffer("radius", ((high - low) / 2).where(has_range, 1))
        self.log_std = nn.Parameter(torch.full_like(low, log_std))

    def forward(self, outputs: Tensor, mask: None) -> Tensor:
        log_std = (self.log_std + self.radius.log()).expand_as(outputs)
        return torch.cat([self.centre + self.radius * outputs, log_std], -1)

    @staticmethod
    def log_prob(params: Tensor, actions: Tensor) -> Tensor:
        mean, log_std = params.chunk(2, -1)
        return -(((actions - mean) / log_std.exp()).square() / 2 + log_std + _HALF_LOG_TAU).sum(-1)

    @staticmethod
    def entropy(params: Tensor) -> Tensor:
        return (params.chunk(2, -1)[1] + (0.5 + _HALF_LOG_TAU)).sum(-1)

    @classmethod
    def cross_entropy(cls, params: Tensor, labels: Tensor) -> Tensor:
        return -cls.log_prob(params, labels)

    @staticmethod
    def noise(rng: np.random.Generator, *shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    @staticmethod
    def sample(params: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """With zero noise, the mean."""
        size = noise.shape[-1]
        return params[..., :size] + np.exp(params[..., size:]) * noise

    @staticmethod
    def sample_label(labels: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return labels


Distribution = type[Categorical] | type[Gaussian]


def distribution_for(spaces: Spaces) -> Distribution:
    return Gaussian if spaces.is_continuous else Categorical

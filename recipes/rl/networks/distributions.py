"""Action distributions, as functions of one tensor of distribution parameters.

`torch.distributions` objects would cost more than a small policy's layers. Actions are drawn on
the host, from noise that the caller supplies, so that they depend on no global random state.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recipes.rl.spaces import Spaces

# It is finite, so that a forbidden action adds 0 × logit, not NaN, to an entropy.
_FORBIDDEN = -1e9
_HALF_LOG_TAU = math.log(math.tau) / 2
_UNBOUNDED = 1e30


class Categorical(nn.Module):
    """One discrete choice. Its parameters are log-probabilities, and a label is probabilities."""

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
        """Draw an action. With zero noise it is the likeliest."""
        return (logits + noise).argmax(-1)

    @staticmethod
    def sample_label(labels: np.ndarray, noise: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return (np.log(labels) + noise).argmax(-1)


class Gaussian(nn.Module):
    """Continuous actions, whose probability is joint over all of their dimensions.

    The parameters are the means and then the log standard deviations, in the environment's units.
    A label is an action.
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
        """Draw an action. With zero noise it is the mean."""
        size = noise.shape[-1]
        return params[..., :size] + np.exp(params[..., size:]) * noise

    @staticmethod
    def sample_label(labels: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return labels


class Composite(nn.Module):
    """Independent choices and Gaussians, for the vectors of `recipes.rl.actions`.

    Its parameters are each choice's normalised logits, and then a `Gaussian`'s. A choice is one-hot
    in an action, so an action is a label too.
    """

    def __init__(self, spaces: Spaces, gaussian: Gaussian | None = None) -> None:
        super().__init__()
        self._counts, self._options = spaces.option_counts, spaces.options
        self.gaussian = gaussian

    def _halves(self, array: Any) -> tuple[Any, Any]:
        return array[..., : self._options], array[..., self._options :]

    def forward(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        logits, means = self._halves(outputs)
        logits = logits if mask is None else logits.where(mask, _FORBIDDEN)
        groups = logits.split(self._counts, -1) if self._counts else ()
        params = [group.log_softmax(-1) for group in groups]
        return torch.cat([*params, self.gaussian(means, None)] if self.gaussian else params, -1)

    def log_prob(self, params: Tensor, actions: Tensor) -> Tensor:
        (logits, gaussian), (codes, values) = self._halves(params), self._halves(actions)
        return (codes * logits).sum(-1) + Gaussian.log_prob(gaussian, values)

    def entropy(self, params: Tensor) -> Tensor:
        logits, gaussian = self._halves(params)
        return Categorical.entropy(logits) + Gaussian.entropy(gaussian)

    def cross_entropy(self, params: Tensor, labels: Tensor) -> Tensor:
        return -self.log_prob(params, labels)

    def noise(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        *batch, size = shape
        gumbel = Categorical.noise(rng, *batch, self._options)
        return np.concatenate([gumbel, Gaussian.noise(rng, *batch, size - self._options)], -1)

    def sample(self, params: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Draw an action. With zero noise it has the likeliest options and the means."""
        (logits, gaussian), (gumbel, normal) = self._halves(params), self._halves(noise)
        return self._action(logits + gumbel, Gaussian.sample(gaussian, normal))

    def sample_label(self, labels: np.ndarray, noise: np.ndarray) -> np.ndarray:
        (probabilities, values), (gumbel, _) = self._halves(labels), self._halves(noise)
        with np.errstate(divide="ignore"):
            return self._action(np.log(probabilities) + gumbel, values)

    def _action(self, scores: np.ndarray, values: np.ndarray) -> np.ndarray:
        groups = np.split(scores, np.cumsum(self._counts, dtype=int), -1)[:-1]
        codes = [group.argmax(-1)[..., None] == np.arange(group.shape[-1]) for group in groups]
        return np.concatenate([*codes, values], -1, dtype=np.float32)


Distribution = type[Categorical] | type[Gaussian] | Composite


def distribution_for(spaces: Spaces) -> Distribution:
    """Return the functions that sample and score actions, given `build_head`'s parameters."""
    if spaces.action_parts:
        return Composite(spaces)
    return Gaussian if spaces.low else Categorical


def build_head(spaces: Spaces, log_std: float) -> nn.Module:
    """Return the layer that turns the actor's outputs into distribution parameters."""
    gaussian = Gaussian(spaces, log_std) if spaces.low else None
    return Composite(spaces, gaussian) if spaces.action_parts else gaussian or Categorical()

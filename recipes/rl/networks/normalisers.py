"""Running means and variances over all processes. They are buffers, so they are saved."""

import numpy as np
import torch
from torch import Tensor, nn

from toolkit import distributed

LIMIT = 10.0


def global_moments(values: np.ndarray) -> tuple[int, np.ndarray, np.ndarray]:
    """The count, mean and variance of every process's rows. Every process must call it."""
    values = values.astype(np.float64)
    local = (len(values), values.mean(0), values.var(0)) if len(values) else None
    parts = [part for part in distributed.all_gather(local) if part]
    if not parts:
        return 0, np.zeros(values.shape[1:]), np.ones(values.shape[1:])
    count = sum(size for size, _, _ in parts)
    mean = sum(size * centre for size, centre, _ in parts) / count
    spread = sum(size * (variance + (centre - mean) ** 2) for size, centre, variance in parts)
    return count, np.asarray(mean), np.asarray(spread / count)


class Normaliser(nn.Module):
    """Standardises and clips. Only `observe` changes it, so evaluation never does."""

    count: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.ones(shape))

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) / self.std).clamp(-LIMIT, LIMIT)

    def observe(self, values: np.ndarray) -> None:
        added, mean, variance = global_moments(values)
        if not added:
            return
        share = added / int(self.count.add_(added))
        old_mean, old_std = self.mean.cpu().double().numpy(), self.std.cpu().double().numpy()
        shift = mean - old_mean
        variance = share * variance + (1 - share) * (old_std**2 + share * shift**2)
        self.mean.copy_(torch.as_tensor(old_mean + share * shift))
        self.std.copy_(torch.as_tensor(np.sqrt(variance).clip(min=1e-4)))


class PixelNormaliser(Normaliser):
    """Subtracts the mean image, so that what moves stands out from a still background.

    All pixels share one standard deviation, or a pixel that seldom changes would drown the others.
    """

    def __init__(self, *shape: int) -> None:
        super().__init__(*shape)
        self.std.fill_(255)

    def forward(self, values: Tensor) -> Tensor:
        shared = self.std.square().mean().sqrt().clamp(min=1)
        return ((values - self.mean) / shared).clamp(-LIMIT, LIMIT)

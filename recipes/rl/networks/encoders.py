"""The encoders that turn each kind of input into a flat vector, and their normalisers."""

import math

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn

from recipes.rl.config import Network
from recipes.rl.envs.guard import blamed
from recipes.rl.spaces import Input
from toolkit import distributed, evaluating, require
from toolkit.config import import_user_callable

LIMIT = 10.0


def global_moments(values: np.ndarray) -> tuple[int, np.ndarray, np.ndarray]:
    """Return the count, mean and variance of all processes' rows. Every process must call it."""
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
    """A layer that standardises and clips by running moments, which only `observe` changes."""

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
        """Add all processes' rows to the running moments. Every process must call it."""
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
    """A normaliser that subtracts the mean image, so that what moves stands out.

    All pixels share one standard deviation, or a pixel that seldom changes would drown the others.
    """

    def __init__(self, *shape: int) -> None:
        super().__init__(*shape)
        self.std.fill_(255)

    def forward(self, values: Tensor) -> Tensor:
        shared = self.std.square().mean().sqrt().clamp(min=1)
        return ((values - self.mean) / shared).clamp(-LIMIT, LIMIT)


class OneHot(nn.Module):
    """An encoder of category codes. The next linear layer embeds each place and code."""

    offsets: Tensor

    def __init__(self, source: Input) -> None:
        super().__init__()
        sizes = torch.tensor(source.sizes).expand(source.shape).flatten()
        starts = torch.tensor(source.starts).expand(source.shape).flatten()
        self.register_buffer("offsets", sizes.cumsum(0) - sizes - starts, persistent=False)
        self.width = int(sizes.sum())

    def forward(self, codes: Tensor) -> Tensor:
        features = codes.new_zeros((codes.shape[0], self.width), dtype=torch.float32)
        return features.scatter_(1, codes.flatten(1) + self.offsets, 1.0)


class Pixels(nn.Module):
    """The convolutions of DQN (Mnih et al. 2015), padded so that small images fit too."""

    def __init__(self, source: Input, network: Network) -> None:
        super().__init__()
        *frames, height, across, colours = source.shape
        sides, channels = (height, across), math.prod(frames) * colours
        width = network.pixel_features
        self.normaliser = PixelNormaliser(*source.shape) if network.normalise_observations else None
        self.layers = nn.Sequential(
            *(nn.Conv2d(channels, 32, 8, stride=4, padding=2), nn.ReLU()),
            *(nn.Conv2d(32, 64, 4, stride=2, padding=1), nn.ReLU()),
            *(nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()),
            nn.Flatten(),
            *(nn.Linear(64 * math.prod(side // 8 for side in sides), width), nn.ReLU()),
        )

    def forward(self, images: Tensor) -> Tensor:
        values = self.normaliser(images) if self.normaliser else images / 255
        return self.layers(rearrange(values, "n ... h w c -> n (... c) h w"))


def build_encoder(source: Input, network: Network) -> tuple[nn.Module, int]:
    """Return the built-in encoder for an input, and how many features it gives."""
    if source.kind == "pixels":
        return Pixels(source, network), network.pixel_features
    if source.kind == "codes":
        encoder = OneHot(source)
        return encoder, encoder.width
    is_normalised = source.kind != "text" and network.normalise_observations
    return Normaliser(*source.shape) if is_normalised else nn.Identity(), source.shape[0]


def user_encoder(factory: str, name: str, source: Input) -> tuple[nn.Module, int] | None:
    """Return the encoder that `factory` builds for the input `name`, if any, and its width."""
    build, what = import_user_callable(factory, "the encoder"), f"the encoder {factory}"
    with blamed(what):
        encoder = build(name, source)
        if encoder is None:
            return None
        require(isinstance(encoder, nn.Module), f"{what} must return an nn.Module or None")
        with evaluating(encoder):
            features = encoder(torch.from_numpy(np.zeros((2, *source.shape), source.dtype)))
    require(
        isinstance(features, Tensor) and features.ndim == 2 and len(features) == 2,
        f"{what} must turn `{name}`, of shape [batch, *{source.shape}], into [batch, features]",
    )
    return encoder, features.shape[1]

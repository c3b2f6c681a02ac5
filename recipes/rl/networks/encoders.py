"""From each kind of input to a flat vector of features."""

import math

import torch
from einops import rearrange
from torch import Tensor, nn

from recipes.rl.config import Network
from recipes.rl.networks.normalisers import Normaliser, PixelNormaliser
from recipes.rl.spaces import Input


class OneHot(nn.Module):
    """Category codes. The linear layer that follows is an embedding for each place and code."""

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
    """The encoder for an input, and how many features it gives."""
    if source.kind == "pixels":
        return Pixels(source, network), network.pixel_features
    if source.kind == "codes":
        encoder = OneHot(source)
        return encoder, encoder.width
    is_normalised = source.kind != "text" and network.normalise_observations
    return Normaliser(*source.shape) if is_normalised else nn.Identity(), source.shape[0]

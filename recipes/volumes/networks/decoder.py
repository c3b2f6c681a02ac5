"""UNETR's convolutional decoder (Hatamizadeh et al., 2022), in three depths and a light form."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from einops import rearrange
from monai.networks.blocks import UnetResBlock, UnetrPrUpBlock, UnetrUpBlock
from torch import Tensor, nn

from recipes.volumes.config import ModelConfig

_BLOCK: dict[str, Any] = {"kernel_size": 3, "norm_name": "instance"}


def _residual(inputs: int, outputs: int) -> nn.Module:
    return UnetResBlock(3, inputs, outputs, stride=1, **_BLOCK)


def _upsampling_skip(inputs: int, outputs: int, doublings: int) -> nn.Module:
    options = {"upsample_kernel_size": 2, "conv_block": True, "res_block": True, **_BLOCK}
    return UnetrPrUpBlock(3, inputs, outputs, doublings - 1, stride=1, **options)


def _up(inputs: int, outputs: int) -> nn.Module:
    return UnetrUpBlock(3, inputs, outputs, upsample_kernel_size=2, res_block=True, **_BLOCK)


def _halve(grid: Tensor) -> Tensor:
    """Compute `avg_pool3d(grid, 3, 2, 1)`, but deterministically on a GPU, and in CPU bf16."""
    grid = F.pad(grid, [1] * 6)
    for axis in (2, 3, 4):
        grid = grid.unfold(axis, 3, 2).mean(-1)
    return grid


class Decoder(nn.Module):
    """A U-Net decoder. Its finest skip connection takes the image, and the others take tokens."""

    def __init__(self, config: ModelConfig, channels: int, outputs: int) -> None:
        super().__init__()
        self.grid, self.pools = config.grid, config.pools_tokens
        # Full resolution is most of the work. The light decoder avoids it, by folding each 2×2×2
        # block of voxels into channels.
        self.fold = 2 if config.decoder == "patch4" else 1
        widths = [config.features << level for level in range(config.decoder_levels)]
        self.skips = nn.ModuleList([_residual(channels * self.fold**3, widths[0])])
        for level, width in enumerate(widths[1:], 1):
            doublings = (config.patch // self.fold).bit_length() - 1 - level
            skip = _upsampling_skip(config.width, width, doublings) if doublings else None
            self.skips.append(skip or _residual(config.width, width))
        self.ups = nn.ModuleList(map(_up, [*widths[1:], config.width], widths))
        self.out = nn.Conv3d(widths[0], outputs * self.fold**3, 1)

    def forward(self, image: Tensor, tokens: Sequence[Tensor]) -> Tensor:
        x, y, _ = self.grid
        *grids, features = (rearrange(t, "b (x y z) d -> b d x y z", x=x, y=y) for t in tokens)
        if self.pools:
            features = _halve(features)
        block = dict.fromkeys("ijk", self.fold)
        if self.fold > 1:
            image = rearrange(image, "b c (x i) (y j) (z k) -> b (c i j k) x y z", **block)
        levels = list(zip([image, *grids], self.skips, self.ups, strict=True))
        for source, skip, up in reversed(levels):
            features = up(features, skip(source))
        logits = self.out(features)
        if self.fold > 1:
            logits = rearrange(logits, "b (c i j k) x y z -> b c (x i) (y j) (z k)", **block)
        return logits

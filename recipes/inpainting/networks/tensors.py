"""Converting between uint8 arrays with channels last and the networks' float tensors."""

from collections.abc import Mapping

import numpy as np
import torch
from einops import rearrange
from torch import Tensor


def to_floats(
    batch: Mapping[str, Tensor], layout: torch.memory_format = torch.channels_last
) -> dict[str, Tensor]:
    """Convert maps to `[batch, channel, height, width]` floats, and scale uint8 ones to [0, 1]."""
    floats = dict(batch)
    for key, value in batch.items():
        if value.ndim > 2:
            maps = rearrange(value if value.ndim == 4 else value[..., None], "b h w c -> b c h w")
            maps = maps.to(torch.float32, memory_format=layout)
            floats[key] = maps / 255 if value.dtype == torch.uint8 else maps
    return floats


def to_uint8(maps: Tensor) -> np.ndarray:
    return rearrange((maps.float() * 255).round().byte(), "b c h w -> b h w c").cpu().numpy()

"""Wide 3×3 convolutions in a quarter of the multiplications, for inference on a CPU.

This is F(4×4, 3×3) of Lavin and Gray, *Fast Algorithms for Convolutional Neural Networks*, 2016.
"""

from functools import cache
from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

# On less, the transforms cost what the products save. On more, the tiles outgrow the cache.
_FEWEST_CHANNELS, _FEWEST_PIXELS, _MOST_PIXELS = 128, 48 * 48, 72 * 72


@cache
def _transforms() -> tuple[Tensor, ...]:
    """Those of a 6×6 tile, of a kernel and of their product, for the points 0, ±1, ±2 and ∞."""
    points = torch.tensor([0, 1, -1, 2, -2], dtype=torch.float64)

    def evaluation(terms: int) -> Tensor:
        at_infinity = torch.eye(terms, dtype=torch.float64)[-1:]
        return torch.cat([torch.linalg.vander(points, N=terms), at_infinity])

    matrices = evaluation(6).inverse().T, evaluation(3), evaluation(4).T
    return tuple(
        torch.kron(matrix.contiguous(), matrix.contiguous()).float() for matrix in matrices
    )


def winograd_conv(maps: Tensor, weight: Tensor) -> Tensor:
    """`F.conv2d(maps, weight)` for a 3×3 kernel. The result is channels-last."""
    of_tile, of_kernel, of_product = _transforms()
    height, width = (side - 2 for side in maps.shape[2:])
    if height % 4 or width % 4:
        maps = F.pad(maps, (0, -width % 4, 0, -height % 4))
    tiles = maps.unfold(2, 6, 4).unfold(3, 6, 4)
    batch, channels, rows, columns = tiles.shape[:4]
    tiles = of_tile @ rearrange(tiles, "b c h w y x -> (y x) (b h w c)")
    kernels = of_kernel @ rearrange(weight, "o c y x -> (y x) (o c)")
    products = tiles.view(36, -1, channels) @ kernels.view(36, -1, channels).mT
    output = of_product @ products.flatten(1)
    output = rearrange(
        output, "(y x) (b h w o) -> b (h y) (w x) o", y=4, b=batch, h=rows, w=columns
    )
    return rearrange(output[:, :height, :width], "b h w o -> b o h w")


class WinogradConvolutions(TorchFunctionMode):
    """While entered, each unpadded convolution that gains from it runs as `winograd_conv`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.conv2d and not kwargs and _suits(*args):
            return winograd_conv(*args[:2])
        return func(*args, **(kwargs or {}))


def _suits(maps: Tensor, weight: Tensor, *options: Any) -> bool:
    has_default_options = not options or (
        options[0] is None and options[1:] == ((1, 1), (0, 0), (1, 1), 1)
    )
    return (
        has_default_options
        and maps.is_cpu
        and maps.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and weight.shape[2:] == (3, 3)
        and min(weight.shape[:2]) >= _FEWEST_CHANNELS
        and maps.ndim == 4
        and _FEWEST_PIXELS <= maps[:, 0].numel() <= _MOST_PIXELS
    )

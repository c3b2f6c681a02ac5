"""Ways to fill a hole that need no training. None of them reads what is in it."""

import torch
from torch import Tensor
from torch.nn import functional as F


def smooth_fill(image: Tensor, mask: Tensor) -> Tensor:
    """Interpolate the known colours smoothly across the hole, from coarse to fine."""
    pyramid = [torch.cat([image * (1 - mask), 1 - mask], 1)]
    for _ in range(6):
        pyramid.append(F.avg_pool2d(pyramid[-1], 2, ceil_mode=True))
    pyramid.append(pyramid[-1].mean((2, 3), keepdim=True))
    filled = torch.zeros_like(pyramid[-1][:, :3])
    for level in reversed(pyramid):
        sums, known = level[:, :3], level[:, 3:]
        means = sums / known.clamp(min=1e-6)
        known_weight = 1 if level is pyramid[-1] else (2 * known).clamp(max=1)
        filled = F.interpolate(filled, level.shape[-2:], mode="bilinear")
        filled = filled + known_weight * (means - filled)
        for _ in range(2):
            filled = F.avg_pool2d(filled, 3, 1, 1, count_include_pad=False)
            filled = filled + known_weight * (means - filled)
    return filled


def _along_rows(image: Tensor, mask: Tensor, smooth: Tensor) -> Tensor:
    """Average the known pixels of a band of rows by nearness. Use `smooth` where none is near."""
    bands = F.avg_pool2d(torch.cat([image * (1 - mask), 1 - mask], 1), (7, 1), 1, (3, 0))
    places = torch.arange(image.shape[-1], device=image.device).to(image.dtype)
    sums = bands @ ((places[:, None] - places).abs() + 1) ** -2
    smooth_weight = 3e-4
    return (sums[:, :3] + smooth_weight * smooth) / (sums[:, 3:] + smooth_weight)


def three_fills(image: Tensor, mask: Tensor) -> Tensor:
    """Fill the image smoothly, along rows and along columns, as `[batch, fill, c, h, w]`."""
    smooth = smooth_fill(image, mask)
    down = _along_rows(*(maps.transpose(2, 3) for maps in (image, mask, smooth))).transpose(2, 3)
    fills = torch.stack([smooth, _along_rows(image, mask, smooth), down], 1)
    return (image * (1 - mask))[:, None] + mask[:, None] * fills

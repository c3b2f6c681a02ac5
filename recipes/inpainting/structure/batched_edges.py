"""scikit-image's Canny detector for a whole batch, on its device, with no host synchronisation."""

import torch
from torch import Tensor
from torch.nn import functional as F

from recipes.inpainting.structure.maps import LUMA

_LOW, _HIGH = 0.1, 0.2
_TRUNCATE = 4


def find_edges_in_batch(image: Tensor, sigma: float, hole: Tensor | None = None) -> Tensor:
    """`find_edges` for `[batch, 3, h, w]` images in [0, 1], and `[batch, 1, h, w]` holes."""
    grey = sum(weight * image[:, channel] for channel, weight in enumerate(LUMA))
    known = torch.ones_like(image[:, 0]) if hole is None else 1 - hole[:, 0]
    smooth = _blur(grey * known, sigma) / (_blur(known, sigma) + torch.finfo(image.dtype).eps)
    strength, is_ridge = _non_maximum_suppression(smooth)
    is_clear = _min_3x3(F.pad(known, (1, 1, 1, 1))) > 0
    weak = is_ridge & is_clear & (strength >= _LOW)
    return _hysteresis(weak, weak & (strength >= _HIGH))[:, None].to(image.dtype)


def _blur(maps: Tensor, sigma: float) -> Tensor:
    def band(length: int) -> Tensor:
        places = torch.arange(length, device=maps.device, dtype=maps.dtype)
        gaps = (places[:, None] - places).abs()
        weights = torch.exp(-0.5 * (gaps / max(sigma, 1e-3)) ** 2)
        return weights * (gaps <= int(_TRUNCATE * sigma + 0.5))

    return band(maps.shape[1]) @ maps @ band(maps.shape[2])


def _shifted(padded: Tensor, down: int, right: int) -> Tensor:
    """Each pixel's neighbour, in maps with a border of one."""
    _, height, width = padded.shape
    return padded[:, 1 + down : height - 1 + down, 1 + right : width - 1 + right]


def _min_3x3(padded: Tensor) -> Tensor:
    rows = padded[:, :-2].minimum(padded[:, 1:-1]).minimum(padded[:, 2:])
    return rows[..., :-2].minimum(rows[..., 1:-1]).minimum(rows[..., 2:])


def _non_maximum_suppression(smooth: Tensor) -> tuple[Tensor, Tensor]:
    """The size of Sobel's gradient, and where it peaks along its own direction."""
    padded = F.pad(smooth, (1, 1, 1, 1), mode="replicate")
    down, right = padded[:, 2:] - padded[:, :-2], padded[..., 2:] - padded[..., :-2]
    down = down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]
    right = right[:, :-2] + 2 * right[:, 1:-1] + right[:, 2:]
    strength = torch.hypot(down, right)

    is_steep, is_falling = down.abs() > right.abs(), down * right >= 0
    slant = torch.where(is_steep, right / down, down / right).abs()
    around = F.pad(strength, (1, 1, 1, 1))

    def beside(way: int) -> Tensor:
        across = torch.where(is_falling, _shifted(around, 0, way), _shifted(around, 0, -way))
        corner = torch.where(is_falling, _shifted(around, way, way), _shifted(around, way, -way))
        return torch.where(is_steep, _shifted(around, way, 0), across).lerp(corner, slant)

    return strength, (beside(1) <= strength) & (beside(-1) <= strength)


def _hysteresis(weak: Tensor, strong: Tensor) -> Tensor:
    """The weak pixels that a chain of weak pixels joins to a strong one.

    Each pixel points at another of its chain, and strong ones at an extra node, 0. Following the
    pointers doubles their reach each round (FastSV: Zhang, Azad and Hu, 2020).
    """
    count = weak[0].numel()
    nodes = torch.arange(1, count + 1, device=weak.device)
    parents = F.pad(torch.where(strong.flatten(1), 0, nodes), (1, 0))
    for _ in range(count.bit_length()):
        grandparents = parents.gather(1, parents)
        offered = torch.where(weak, grandparents[:, 1:].view_as(weak), count)
        least = _min_3x3(F.pad(offered, (1, 1, 1, 1), value=count))
        least = F.pad(torch.where(weak, least, count).flatten(1), (1, 0))
        before, parents = (
            parents,
            grandparents.minimum(least).scatter_reduce(1, parents, least, "amin"),
        )
        if weak.is_cpu and torch.equal(parents, before):
            break
    return (parents[:, 1:] == 0).view_as(weak)

"""ZITS's masking positional encoding: how deep a pixel lies in the hole, and which way is out."""

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

SIDE = 256
_DEEPEST = 128
# These (row, column) steps go up-left, down-left, up-right and down-right.
_QUADRANTS = ((-1, -1), (1, -1), (-1, 1), (1, 1))


def square_hole(hole: np.ndarray) -> np.ndarray:
    """Resize the hole to 256×256, where ZITS measures it whatever the image's size."""
    return cv2.resize(hole.view(np.uint8) * 255, (SIDE, SIDE), interpolation=cv2.INTER_AREA) > 0


def encode_holes(mask: Tensor, square: Tensor, distances: int) -> dict[str, Tensor]:
    """Encode `[batch, 1, h, w]` masks as a `distance` index and four `direction` flags."""
    depth = _depth(square[:, 0] == 0)[:, None].to(mask.dtype)
    padded = F.pad(depth, (1, 1, 1, 1), mode="reflect")

    def neighbour(down: int, right: int) -> Tensor:
        return padded[..., 1 + down : 1 + down + SIDE, 1 + right : 1 + right + SIDE]

    flags = [
        neighbour(down, 0).minimum(neighbour(0, right)).minimum(neighbour(down, right)) < depth
        for down, right in _QUADRANTS
    ]
    rows = (depth * distances // _DEEPEST).clamp(max=max(distances - 1, 0))
    maps = F.interpolate(torch.cat([rows, *flags], 1), mask.shape[2:]) * mask
    return {"distance": maps[:, :1], "direction": maps[:, 1:]}


def _depth(known: Tensor) -> Tensor:
    """Return the chessboard distance to a known pixel, capped at `SIDE - 1`."""
    if known.device.type != "cpu":
        return _depth_by_search(known)
    depths = [cv2.distanceTransform(hole, cv2.DIST_C, 3) for hole in (~known).byte().numpy()]
    return torch.from_numpy(np.stack(depths)).clamp(max=SIDE - 1).long()


def _depth_by_search(known: Tensor) -> Tensor:
    """Find `_depth` by a binary search for the largest empty square, which stays on the GPU."""
    counts = F.pad(known.cumsum(1, dtype=torch.int32).cumsum(2, dtype=torch.int32), (1, 0, 1, 0))
    places = torch.arange(SIDE, device=known.device)
    depth = torch.zeros_like(known, dtype=torch.long)

    def known_before(rows: Tensor, columns: Tensor) -> Tensor:
        return counts.flatten(1).gather(1, (rows * (SIDE + 1) + columns).flatten(1))

    for power in reversed(range((SIDE - 1).bit_length())):
        tried = depth + 2**power
        top, left = ((at - tried + 1).clamp(min=0) for at in (places[:, None], places))
        bottom, right = ((at + tried).clamp(max=SIDE) for at in (places[:, None], places))
        inside = known_before(bottom, right) - known_before(top, right)
        inside += known_before(top, left) - known_before(bottom, left)
        depth = torch.where(inside.view_as(depth) == 0, tried, depth)
    return depth

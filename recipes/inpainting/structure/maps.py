"""Structure maps: an image's edges and straight lines, as the two channels of a uint8 array.

`find_edges_in_batch` repeats scikit-image's Canny detector on the device, with no host sync.
"""

import cv2
import numpy as np
import torch
from skimage.draw import line_aa
from skimage.feature import canny
from torch import Tensor
from torch.nn import functional as F

LINE_THRESHOLD = 0.85
_LUMA = (0.2125, 0.7154, 0.0721)
_LOW, _HIGH = 0.1, 0.2
_TRUNCATE = 4


def resize(image: np.ndarray, height: int, width: int) -> np.ndarray:
    shrinks = height < image.shape[0] and width < image.shape[1]
    method = cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR
    return cv2.resize(image, (width, height), interpolation=method)


def resize_touched(hole: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize the hole, and grow it to every pixel that it overlaps."""
    return resize(hole.astype(np.float32), height, width) > 0


def hide(image: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """Return the image with a black hole. A fourth channel holds guide strokes, and is kept."""
    hidden = image * ~hole[..., None]
    hidden[..., 3:] = image[..., 3:]
    return hidden


def resize_known(
    rgb: np.ndarray, hole: np.ndarray, height: int, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """Resize an image and its hole. Whatever the hole touches becomes hole, and black."""
    if hole.shape != (height, width):
        rgb = resize(hide(rgb, hole), height, width)
        hole = resize_touched(hole, height, width)
    return hide(rgb, hole), hole


def find_edges(rgb: np.ndarray, sigma: float, hole: np.ndarray | None = None) -> np.ndarray:
    """Find Canny's edges. With a hole, use the known pixels alone, and skip its border."""
    return canny(rgb @ (np.array(_LUMA) / 255), sigma, mask=None if hole is None else ~hole)


def draw_lines(
    segments: np.ndarray, height: int, width: int, threshold: float = LINE_THRESHOLD
) -> np.ndarray:
    """Draw rows of (y1, x1, y2, x2, score), in fractions of the sides, as a float map."""
    canvas = np.zeros((height, width), np.float32)
    ends = segments[segments[:, 4] > threshold, :4] * np.array([height, width] * 2, np.float32)
    if strokes := [line_aa(*segment) for segment in ends.astype(int).tolist()]:
        rows, columns, intensity = map(np.concatenate, zip(*strokes, strict=True))
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        places = (rows * width + columns)[inside]
        np.maximum.at(canvas.ravel(), places, intensity[inside].astype(np.float32))
    return canvas


def stack_structure(edges: np.ndarray, lines: np.ndarray) -> np.ndarray:
    return np.dstack([edges.view(np.uint8) * 255, lines_to_uint8(lines)])


def lines_to_uint8(lines: np.ndarray) -> np.ndarray:
    return cv2.convertScaleAbs(lines, alpha=255)


def known_structure(
    rgb: np.ndarray, hole: np.ndarray, lines: np.ndarray, sigma: float
) -> np.ndarray:
    """Make TSR's input from the known pixels. The whole image's edges would leak the hole."""
    return stack_structure(find_edges(rgb, sigma, hole), lines * ~hole)


def find_edges_in_batch(image: Tensor, sigma: float, hole: Tensor | None = None) -> Tensor:
    """Compute `find_edges` for `[batch, 3, h, w]` images in [0, 1] and `[batch, 1, h, w]` holes."""
    grey = sum(weight * image[:, channel] for channel, weight in enumerate(_LUMA))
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
    """Return each pixel's neighbour, from maps with a border of one."""
    _, height, width = padded.shape
    return padded[:, 1 + down : height - 1 + down, 1 + right : width - 1 + right]


def _min_3x3(padded: Tensor) -> Tensor:
    rows = padded[:, :-2].minimum(padded[:, 1:-1]).minimum(padded[:, 2:])
    return rows[..., :-2].minimum(rows[..., 1:-1]).minimum(rows[..., 2:])


def _non_maximum_suppression(smooth: Tensor) -> tuple[Tensor, Tensor]:
    """Return the size of Sobel's gradient, and where it peaks along its own direction."""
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
    """Find the weak pixels that a chain of weak pixels joins to a strong one.

    Each pixel points at another of its chain, and strong ones at an extra node, 0. Following the
    pointers doubles their reach each round (FastSV: Zhang, Azad and Hu, 2020).
    """
    if weak.is_mps:  # MPS may lack `scatter_reduce` for integers.
        return _hysteresis(weak.cpu(), strong.cpu()).to(weak.device)
    count = weak[0].numel()
    nodes = torch.arange(1, count + 1, device=weak.device)
    parents = F.pad(torch.where(strong.flatten(1), 0, nodes), (1, 0))
    for _ in range(count.bit_length()):
        grandparents = parents.gather(1, parents)
        offered = torch.where(weak, grandparents[:, 1:].view_as(weak), count)
        least = _min_3x3(F.pad(offered, (1, 1, 1, 1), value=count))
        least = F.pad(torch.where(weak, least, count).flatten(1), (1, 0))
        before = parents
        parents = grandparents.minimum(least).scatter_reduce(1, parents, least, "amin")
        if weak.is_cpu and torch.equal(parents, before):
            break
    return (parents[:, 1:] == 0).view_as(weak)

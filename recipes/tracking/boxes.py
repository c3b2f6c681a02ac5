"""Arithmetic on `(x, y, width, height)` boxes in continuous pixels, along any leading axes."""

import numpy as np

Size = tuple[int, int]
"""An image's width and height."""
MIN_SIDE = 3


def from_centre(centre: np.ndarray, sides: np.ndarray) -> np.ndarray:
    return np.concatenate([centre - sides / 2, sides], axis=-1)


def centre(box: np.ndarray) -> np.ndarray:
    return box[..., :2] + box[..., 2:] / 2


def enclosing(points: np.ndarray) -> np.ndarray:
    """Return the axis-aligned box around `[..., count, 2]` points."""
    low = points.min(axis=-2)
    return np.concatenate([low, points.max(axis=-2) - low], axis=-1)


def with_context(box: np.ndarray, margin: float) -> np.ndarray:
    """Add `margin` times the box's size on each side."""
    sides = box[..., 2:]
    return np.concatenate([box[..., :2] - margin * sides, (1 + 2 * margin) * sides], axis=-1)


def to_crop(box: np.ndarray, region: np.ndarray, size: int | Size) -> np.ndarray:
    """Map a box from frame pixels to those of a crop: `region`, resized to `size`."""
    scale = np.divide(size, region[..., 2:])
    return np.concatenate([(box[..., :2] - region[..., :2]) * scale, box[..., 2:] * scale], axis=-1)


def to_frame(box: np.ndarray, region: np.ndarray, size: int | Size) -> np.ndarray:
    """Map a box from a crop's pixels back to the frame's. It inverts `to_crop`."""
    scale = region[..., 2:] / size
    return np.concatenate([box[..., :2] * scale + region[..., :2], box[..., 2:] * scale], axis=-1)


def intersection(box: np.ndarray, other: np.ndarray) -> np.ndarray:
    low = np.maximum(box[..., :2], other[..., :2])
    high = np.minimum(box[..., :2] + box[..., 2:], other[..., :2] + other[..., 2:])
    return np.concatenate([low, np.maximum(high - low, 0)], axis=-1)


def visible_part(box: np.ndarray, frame: Size) -> np.ndarray:
    return intersection(box, np.array([0, 0, *frame]))


def is_usable(box: np.ndarray, frame: Size) -> np.ndarray:
    """Tell whether enough of a box lies in the frame to crop it. A NaN box is not usable."""
    return visible_part(box, frame)[..., 2:].min(axis=-1) >= MIN_SIDE


def slid_inside(box: np.ndarray, frame: Size) -> np.ndarray:
    """Clamp as the benchmarks do: move the corner into the frame, then cut the sides to fit."""
    corner = np.clip(box[..., :2], 0, frame)
    return np.concatenate([corner, np.clip(box[..., 2:], 0, frame - corner)], axis=-1)


def kept_usable(box: np.ndarray, frame: Size) -> np.ndarray:
    """Return the part of a box inside the frame, widened to at least `MIN_SIDE` pixels a side."""
    part = visible_part(box, frame)
    sides = np.maximum(part[..., 2:], MIN_SIDE)
    return np.concatenate([np.minimum(part[..., :2], frame - sides), sides], axis=-1)


def iou(box: np.ndarray, other: np.ndarray) -> np.ndarray:
    overlap = intersection(box, other)[..., 2:].prod(axis=-1)
    union = box[..., 2:].prod(axis=-1) + other[..., 2:].prod(axis=-1) - overlap
    return np.clip(overlap / (union + np.finfo(float).eps), 0, 1)

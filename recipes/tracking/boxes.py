"""Arithmetic on `(x, y, width, height)` boxes in continuous pixels, along any leading axes."""

import numpy as np

Size = tuple[int, int]
"""A picture's width and height."""
MIN_SIDE = 3


def from_centre(middle: np.ndarray, sides: np.ndarray) -> np.ndarray:
    return np.concatenate([middle - sides / 2, sides], axis=-1)


def centre(box: np.ndarray) -> np.ndarray:
    return box[..., :2] + box[..., 2:] / 2


def enclosing(points: np.ndarray) -> np.ndarray:
    """The upright box around `[..., count, 2]` points."""
    low = points.min(axis=-2)
    return np.concatenate([low, points.max(axis=-2) - low], axis=-1)


def with_context(box: np.ndarray, margin: float) -> np.ndarray:
    """The box with `margin` times its size added on each side."""
    sides = box[..., 2:]
    return np.concatenate([box[..., :2] - margin * sides, (1 + 2 * margin) * sides], axis=-1)


def to_crop(box: np.ndarray, region: np.ndarray, size: int | Size) -> np.ndarray:
    """A box of the frame, as seen in `region` resized to `size`."""
    scale = np.divide(size, region[..., 2:])
    return np.concatenate([(box[..., :2] - region[..., :2]) * scale, box[..., 2:] * scale], axis=-1)


def to_frame(box: np.ndarray, region: np.ndarray, size: int | Size) -> np.ndarray:
    """The inverse of `to_crop`."""
    scale = region[..., 2:] / size
    return np.concatenate([box[..., :2] * scale + region[..., :2], box[..., 2:] * scale], axis=-1)


def intersection(box: np.ndarray, other: np.ndarray) -> np.ndarray:
    low = np.maximum(box[..., :2], other[..., :2])
    high = np.minimum(box[..., :2] + box[..., 2:], other[..., :2] + other[..., 2:])
    return np.concatenate([low, np.maximum(high - low, 0)], axis=-1)


def visible_part(box: np.ndarray, frame: Size) -> np.ndarray:
    return intersection(box, np.array([0, 0, *frame]))


def is_usable(box: np.ndarray, frame: Size) -> np.ndarray:
    """Whether enough of a box lies in the frame to crop it. False for NaN."""
    return visible_part(box, frame)[..., 2:].min(axis=-1) >= MIN_SIDE


def slid_inside(box: np.ndarray, frame: Size) -> np.ndarray:
    """The corner moved into the frame, and then the sides cut to fit, as benchmarks clamp."""
    corner = np.clip(box[..., :2], 0, frame)
    return np.concatenate([corner, np.clip(box[..., 2:], 0, frame - corner)], axis=-1)


def kept_usable(box: np.ndarray, frame: Size) -> np.ndarray:
    """The visible part, grown inwards if it is thinner than `MIN_SIDE`."""
    part = visible_part(box, frame)
    sides = np.maximum(part[..., 2:], MIN_SIDE)
    return np.concatenate([np.minimum(part[..., :2], frame - sides), sides], axis=-1)


def iou(box: np.ndarray, other: np.ndarray) -> np.ndarray:
    shared = intersection(box, other)[..., 2:].prod(axis=-1)
    union = box[..., 2:].prod(axis=-1) + other[..., 2:].prod(axis=-1) - shared
    return np.clip(shared / (union + np.finfo(float).eps), 0, 1)

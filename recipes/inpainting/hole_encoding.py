"""ZITS's masking positional encoding: how deep a pixel lies in the hole, and which way is out."""

import cv2
import numpy as np

_SIDE = 256
_DEEPEST = 128
# Up-left, down-left, up-right, down-right, as (row, column) steps.
_QUADRANTS = ((-1, -1), (1, -1), (-1, 1), (1, 1))


def encode_hole(hole: np.ndarray, distances: int) -> tuple[np.ndarray, np.ndarray]:
    """Table rows `[height, width]` below `distances`, and direction flags `[height, width, 4]`."""
    square = cv2.resize(hole.view(np.uint8) * 255, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    # With no known pixel at all, the transform gives huge values.
    depth = cv2.distanceTransform(square, cv2.DIST_C, 3).clip(max=_SIDE).astype(np.int32)
    padded = np.pad(depth, 1, mode="reflect")

    def neighbour(down: int, right: int) -> np.ndarray:
        return padded[1 + down : 1 + down + _SIDE, 1 + right : 1 + right + _SIDE]

    flags = [
        np.minimum(np.minimum(neighbour(down, 0), neighbour(0, right)), neighbour(down, right))
        < depth
        for down, right in _QUADRANTS
    ]
    rows = np.minimum(depth * distances // _DEEPEST, max(distances - 1, 0)).astype(np.int16)

    def to_full_size(values: np.ndarray) -> np.ndarray:
        return cv2.resize(values, hole.shape[::-1], interpolation=cv2.INTER_NEAREST) * hole

    direction = cv2.merge([to_full_size(flag.view(np.uint8)) for flag in flags])
    return to_full_size(rows), direction

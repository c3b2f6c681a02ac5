"""Margins around a hole, which take in the rim that a tight mask leaves of an object."""

import cv2
import numpy as np

from toolkit import require


def check_margins(**margins: int) -> None:
    for name, pixels in margins.items():
        require(pixels >= 0, f"{name} must be 0 or more, not {pixels}")


def grow_hole(hole: np.ndarray, pixels: int) -> np.ndarray:
    """A copy of `hole` that also has every pixel within a distance of `pixels`.

    Args:
        hole: A bool array, `[height, width]`, that is true in the hole.
        pixels: How far to grow it. 0 changes nothing.
    """
    check_margins(pixels=pixels)
    grown = np.array(hole, bool, order="C")
    if pixels and grown.any():
        box = _box_around(grown, pixels)
        grown[box] = _distance_to(grown[box]) <= pixels
    return grown


def feathered(hole: np.ndarray, pixels: int) -> np.ndarray:
    """A fill's uint8 opacity: 255 in the hole, fading to nothing over the `pixels` around it."""
    opacity = hole * np.uint8(255)
    if pixels and hole.any():
        box = _box_around(hole, pixels)
        distance = _distance_to(hole[box])
        opacity[box] = np.ceil(255 * (1 - distance / (pixels + 1))).clip(0) * (distance <= pixels)
    return opacity


def _box_around(hole: np.ndarray, margin: int) -> tuple[slice, ...]:
    spans = (np.flatnonzero(hole.any(axis)).tolist() for axis in (1, 0))
    return tuple(slice(max(span[0] - margin, 0), span[-1] + margin + 1) for span in spans)


def _distance_to(hole: np.ndarray) -> np.ndarray:
    return cv2.distanceTransform((~hole).astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)

"""Boxes drawn on frames."""

from collections.abc import Sequence

import cv2
import numpy as np

from recipes.tracking.online import Sighting

_FOUND, _LOST, _TRUE = (0, 255, 0), (255, 40, 40), (255, 255, 255)
_THUMBNAIL_HEIGHT = 150


def with_sighting(frame: np.ndarray, sighting: Sighting) -> np.ndarray:
    """A copy with the box and its confidence: green, or red while the target is lost."""
    picture, colour = frame.copy(), _LOST if sighting.lost else _FOUND
    thickness = max(round(max(frame.shape) / 400), 1)
    _outline(picture, sighting.box, colour, thickness)
    label = f"{sighting.confidence:.2f}" + " lost" * sighting.lost
    corner = (round(sighting.box[0]), max(round(sighting.box[1]) - 3 * thickness, 10 * thickness))
    cv2.putText(picture, label, corner, cv2.FONT_HERSHEY_SIMPLEX, 0.3 * thickness + 0.05, colour)
    return picture


def thumbnail(frame: np.ndarray, sighting: Sighting, truth: np.ndarray) -> np.ndarray:
    """A small copy, with the true box in white too."""
    scale = _THUMBNAIL_HEIGHT / len(frame)
    small = cv2.resize(frame, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    if np.isfinite(truth).all():
        _outline(small, (scale * truth).tolist(), _TRUE, 1)
    box = tuple(scale * value for value in sighting.box)
    return with_sighting(small, Sighting(box, sighting.confidence, sighting.lost))


def _outline(
    picture: np.ndarray, box: Sequence[float], colour: Sequence[int], thickness: int
) -> None:
    cv2.rectangle(picture, [round(value) for value in box], colour, thickness)

"""Cutting a region out of a frame, resized, with the frame's mean colour beyond its edges."""

import cv2
import numpy as np

from recipes.tracking.boxes import Size

Colour = tuple[float, ...]
_MAX_OVERSAMPLED_SIDE = 384


def size_of(frame: np.ndarray) -> Size:
    return frame.shape[1], frame.shape[0]


def mean_colour(frame: np.ndarray) -> Colour:
    return tuple(round(channel) for channel in cv2.mean(frame)[:3])


def crop(
    frame: np.ndarray, region: np.ndarray, size: Size, fill: Colour | None = None
) -> np.ndarray:
    """Resize `region` of the frame to `size`, padding with `fill` or the frame's mean colour.

    The region may be fractional and of any extent: the cost depends on `size` alone.
    """
    if fill is None:
        leaves_frame = (region[:2] < 0).any() or (region[:2] + region[2:] > size_of(frame)).any()
        fill = mean_colour(frame[::8, ::8] if leaves_frame else frame[:1, :1])
    # Bilinear sampling aliases when it skips pixels, so a large region is sampled more finely.
    factor = max(min(int((region[2:] / size).max()), _MAX_OVERSAMPLED_SIDE // max(size)), 1)
    fine = (size[0] * factor, size[1] * factor)
    step = region[2:] / fine
    to_frame = np.column_stack([np.diag(step), region[:2] + (step - 1) / 2])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    sampled = cv2.warpAffine(frame, to_frame, fine, flags=flags, borderValue=fill)
    return cv2.resize(sampled, size, interpolation=cv2.INTER_AREA) if factor > 1 else sampled


def crop_whole_pixels(
    frame: np.ndarray, region: np.ndarray, size: Size, fill: Colour
) -> np.ndarray:
    """Crop as the original SiamABC does, bit for bit: pad an integer region, then resize it."""
    x, y, width, height = region.astype(int)
    padded = np.full((height, width, 3), fill, np.uint8)
    part = frame[max(y, 0) : y + height, max(x, 0) : x + width]
    padded[max(-y, 0) :, max(-x, 0) :][: part.shape[0], : part.shape[1]] = part
    return cv2.resize(padded, size)

"""Which pixels a mask marks, in the ways that editors and labelling tools save one."""

from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from toolkit.data import to_rgb

# Levels out of 255 that are this close look alike, so a mask with no higher one holds labels.
_INVISIBLE = 16


class Reading(NamedTuple):
    hole: np.ndarray
    rule: str
    """How the hole was told from the rest, for a message."""
    is_ambiguous: bool = False


def hole_in(mask: Image.Image) -> np.ndarray:
    """Return the hole as a bool array."""
    return read_mask(mask).hole


def read_mask(mask: Image.Image) -> Reading:
    """Read a mask of any mode: white on black, labels, paint on a clear layer, an erased photo."""
    levels, alpha = _levels(mask), _alpha(mask)
    if alpha is None or _over_half(alpha).all():
        reading = _read_opaque(mask, levels)
    else:
        reading = _read_layer(mask, levels, alpha)
    # Holes are mostly the smaller part, so a larger one may be a mask that was meant the other way.
    is_most = 2 * int(np.count_nonzero(reading.hole)) > reading.hole.size
    return reading._replace(is_ambiguous=reading.is_ambiguous or is_most)


def _read_opaque(mask: Image.Image, levels: np.ndarray) -> Reading:
    bright = _over_half(levels)
    dim = (levels > max(levels.min(), 0)) & ~bright
    if not dim.any() or (levels[dim] % 1).any():
        return Reading(bright, "white is the hole")
    peak = levels.max()
    if peak > _INVISIBLE and not _are_patches(levels, dim):
        return Reading(bright, "white is the hole")
    has_white = 128 <= peak <= 255 or peak >= 32768
    if has_white and not np.ptp(to_rgb(mask)[dim], axis=1).any():
        return Reading(bright, "white is the hole, and dark grey is not", is_ambiguous=True)
    return Reading(bright | dim, "every label but the background's is the hole")


def _are_patches(levels: np.ndarray, dim: np.ndarray) -> bool:
    """Whether the `dim` pixels form flat patches, and not the ramp of a soft edge."""
    levels = levels.astype(np.float32)
    is_flat = (cv2.dilate(levels, np.ones((3, 3), np.uint8)) == levels)[dim].mean() > 0.75
    # A very wide ramp has flat steps too, but one at each of the levels up to half of white.
    return bool(is_flat and len(np.unique(levels[dim])) < 100)


def _read_layer(mask: Image.Image, levels: np.ndarray, alpha: np.ndarray) -> Reading:
    """Tell paint on a clear layer from a hole erased in a full one, by the opaque colours."""
    opaque = _over_half(alpha)
    # Colours at a soft rim are mixed with whatever the clear pixels hold.
    colours = to_rgb(mask)[alpha == alpha.max()]
    colours = colours[:: len(colours) // 100_000 + 1]
    black, white = colours.max(1) <= _INVISIBLE, colours.min(1) >= 255 - _INVISIBLE
    if black.any() and white.any() and (black | white).mean() > 0.9:
        hole = _over_half(np.minimum(levels, alpha))
        return Reading(hole, "white is the hole, and transparency is not", is_ambiguous=True)
    is_full = opaque.mean() > 0.5
    if is_full and black.all():
        return Reading(~opaque, "transparency is the hole, and black is not", is_ambiguous=True)
    is_one_colour = np.ptp(colours, axis=0).max() <= _INVISIBLE
    counts = np.sort(np.unique(colours, axis=0, return_counts=True)[1])
    is_photo = counts[-32:].sum() < 0.9 * len(colours)
    if is_photo or (is_full and not is_one_colour):
        return Reading(~opaque, "what is erased is the hole")
    return Reading(opaque, "what is painted is the hole")


def _levels(mask: Image.Image) -> np.ndarray:
    """Each pixel's brightest channel, so that any colour marks it."""
    if mask.mode.startswith(("I", "F")):
        return np.asarray(mask)
    return np.maximum.reduce(cv2.split(to_rgb(mask)))


def _alpha(mask: Image.Image) -> np.ndarray | None:
    if not mask.has_transparency_data or mask.mode.startswith("I"):
        return None
    alpha = np.asarray(mask.convert("RGBA").getchannel("A"))
    return alpha if alpha.any() else None


def _over_half(levels: np.ndarray) -> np.ndarray:
    # Half the peak, so that masks of 0 and 1 work like those of 0 and 255.
    return levels > max(levels.max() / 2, 0)

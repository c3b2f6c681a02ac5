"""Holes, generated as in LaMa or read from mask images. A hole is a bool array, True inside."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from recipes.inpainting.config import Masks
from toolkit import Draw, SkipSample, files
from toolkit.data import Photos, open_photos, to_rgb

Range = tuple[int, int]
"""A range that includes both of its ends."""
# Levels out of 255 that are this close look alike, so a mask with no higher one holds labels.
_INVISIBLE = 16


@dataclass(frozen=True)
class _Style:
    strokes: Range
    length: int
    width: int
    boxes: Range = (0, 0)
    box_side: Range = (0, 0)
    margin: int = 0
    box_odds: float = 0.3
    max_area: float = 0.5


# The keys are a style's name, and the side of the square that its lengths are meant for.
_STYLES = {
    ("training", 256): _Style((1, 6), 200, 100, (1, 4), (30, 150), 10, box_odds=1, max_area=0.99),
    ("thin", 256): _Style((4, 51), 40, 10, box_odds=0),
    ("thin", 512): _Style((4, 71), 100, 20, box_odds=0),
    ("medium", 256): _Style((4, 6), 100, 50, (1, 5), (10, 50)),
    ("medium", 512): _Style((4, 11), 200, 100, (1, 5), (30, 150)),
    ("thick", 256): _Style((1, 6), 200, 100, (1, 3), (30, 150), 10),
    ("thick", 512): _Style((1, 6), 450, 250, (1, 4), (30, 300), 10),
}


def generate_hole(style_name: str, side: int, rng: np.random.Generator) -> np.ndarray:
    """Draw random strokes or boxes in a square frame."""
    frame = 512 if side > 384 and (style_name, 512) in _STYLES else 256
    style = _STYLES[style_name, frame]
    while True:
        canvas = np.zeros((frame, frame), np.uint8)
        has_boxes = rng.random() < style.box_odds / (1 + style.box_odds)
        (_draw_boxes if has_boxes else _draw_strokes)(canvas, style, rng)
        hole = resize_hole(canvas, side, side)
        if 0 < hole.mean() <= style.max_area:
            return hole


def _draw_strokes(canvas: np.ndarray, style: _Style, rng: np.random.Generator) -> None:
    side = len(canvas)
    for number in range(rng.integers(*style.strokes, endpoint=True)):
        x, y = rng.integers(side, size=2).tolist()
        for _ in range(rng.integers(1, 6)):
            angle = (0.01 + rng.integers(4)) * (1 if number % 2 else -1)
            length, thickness = 10 + rng.integers(style.length), 5 + int(rng.integers(style.width))
            end_x = min(max(int(x + length * math.sin(angle)), 0), side)
            end_y = min(max(int(y + length * math.cos(angle)), 0), side)
            cv2.line(canvas, (x, y), (end_x, end_y), (1,), thickness)
            x, y = end_x, end_y


def _draw_boxes(canvas: np.ndarray, style: _Style, rng: np.random.Generator) -> None:
    for _ in range(rng.integers(*style.boxes, endpoint=True)):
        sides = rng.integers(*style.box_side, size=2, endpoint=True)
        top, left = rng.integers(style.margin, len(canvas) - style.margin - sides, endpoint=True)
        canvas[top : top + sides[0], left : left + sides[1]] = 1


def resize_hole(hole: np.ndarray, height: int, width: int) -> np.ndarray:
    return cv2.resize(hole.view(np.uint8), (width, height), interpolation=cv2.INTER_NEAREST) > 0


def _read_hole(masks: Photos, index: int, side: int) -> np.ndarray:
    return resize_hole(read_mask(masks[index].open()).hole, side, side)


class TrainingHoles:
    def __init__(self, masks: Masks, cache: Path) -> None:
        self._masks = masks
        self._sources = [open_photos(source, cache) for source in masks.files]
        self.fingerprint = files.digest(source.fingerprint for source in self._sources)

    def __call__(self, side: int, rng: np.random.Generator) -> np.ndarray:
        if not self._sources:
            return generate_hole(self._masks.style, side, rng)
        shares = self._masks.shares or None
        choice = int(rng.choice(len(shares or self._sources), p=shares))
        sources = self._sources[choice : choice + 1] or self._sources
        holes = [_read_hole(source, int(rng.integers(len(source))), side) for source in sources]
        flips = tuple(axis for axis in (0, 1) if rng.random() < 0.5)
        return np.flip(np.logical_or.reduce(holes), flips).copy()


class ValidationHoles:
    """The holes for validation. A photo gets the same one every time."""

    def __init__(self, source: str | None, cache: Path) -> None:
        self._masks = open_photos(source, cache) if source else None
        self.fingerprint = self._masks.fingerprint if self._masks else "generated"
        if self._masks:
            self._masks.require_readable()

    def __call__(self, side: int, draw: Draw) -> np.ndarray:
        if self._masks is None:
            return generate_hole("thick", side, draw.rng)
        index = draw.index % len(self._masks)
        hole = _read_hole(self._masks, index, side)
        if hole.all() or not hole.any():
            state = "all hole" if hole.all() else "empty"
            raise SkipSample(f"the mask {self._masks.names[index]} is {state}")
        return hole


class Reading(NamedTuple):
    hole: np.ndarray
    rule: str
    """How the hole was told from the rest, for a message."""
    is_ambiguous: bool = False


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
    if levels.dtype.kind == "f" and levels.min() < -max(levels.max() / 2, 1):
        return Reading(levels > 0, "a positive logit is the hole")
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
    """Tell whether the `dim` pixels form flat patches, and not the ramp of a soft edge."""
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
    """Return each pixel's brightest channel, so that any colour marks it."""
    if mask.mode.startswith(("I", "F")):
        return np.asarray(mask)
    return np.maximum.reduce(cv2.split(to_rgb(mask)))


def _alpha(mask: Image.Image) -> np.ndarray | None:
    if not mask.has_transparency_data or mask.mode.startswith("I"):
        return None
    alpha = np.asarray(mask.convert("RGBA").getchannel("A"))
    return alpha if alpha.any() else None


def _over_half(levels: np.ndarray) -> np.ndarray:
    # The cut is at half the peak, so that masks of 0 and 1 work like those of 0 and 255.
    return levels > max(levels.max() / 2, 0)

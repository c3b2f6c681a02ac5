"""Holes: generated as in LaMa, or read from images. A hole is a bool array, True inside."""

import math
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from recipes.inpainting.config import Masks
from recipes.inpainting.data.mask_images import hole_in
from toolkit import Draw, SkipSample, files
from toolkit.data import Photos, open_photos

Range = tuple[int, int]
"""Both ends included."""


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


# By name, and by the side of the square that the lengths, in pixels, are meant for.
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
    """Strokes or boxes in a square frame."""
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
    return resize_hole(hole_in(masks[index].open()), side, side)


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
    """The same hole for a photo at every validation."""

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

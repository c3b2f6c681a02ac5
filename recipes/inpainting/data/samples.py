"""Transforms from a photo to a sample: uint8 arrays with channels last."""

from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from recipes.inpainting.config import FtrConfig, SsuConfig, StructureMaps, TsrConfig
from recipes.inpainting.data.augmentation import distort_colour, distort_geometry
from recipes.inpainting.data.masks import TrainingHoles, ValidationHoles
from recipes.inpainting.data.splits import Lines
from recipes.inpainting.structure.hole_encoding import SIDE, square_hole
from recipes.inpainting.structure.maps import (
    draw_lines,
    find_edges,
    lines_to_uint8,
    resize,
    resize_known,
    stack_structure,
)
from toolkit import Draw
from toolkit.data import Photo

Sample = dict[str, np.ndarray]
_SSU_LINE_THRESHOLD = 0.925
# Decoding and drawing would dominate a small run, so this many photos are kept, up to this side.
_CACHED_PHOTOS, _LARGEST_CACHED = 1024, 256


def resized_image(
    photo: Photo, side: int, keep_aspect: bool = False, lines: Lines | None = None
) -> np.ndarray:
    """Return the resized photo, read-only. With `lines`, their map is a fourth channel."""
    load = cached_image if side <= _LARGEST_CACHED else cached_image.__wrapped__
    return load(photo, side, keep_aspect, lines)


@lru_cache(_CACHED_PHOTOS)
def cached_image(photo: Photo, side: int, keep_aspect: bool, lines: Lines | None) -> np.ndarray:
    rgb = photo.rgb(at_least=2 * side)
    height, width = rgb.shape[:2]
    scale = side / min(height, width)
    size = (round(height * scale), round(width * scale)) if keep_aspect else (side, side)
    rgb = resize(rgb, *size)
    if lines:
        rgb = np.dstack([rgb, lines_to_uint8(draw_lines(lines(photo), *size))])
    rgb.setflags(write=False)
    return rgb


@dataclass
class InpaintingSamples:
    """Samples of an image, a mask and ZITS's lines. Edges are found later, on the device."""

    config: FtrConfig
    holes: TrainingHoles
    lines: Lines | None

    def __call__(self, photo: Photo, draw: Draw) -> Sample:
        config, rng = self.config, draw.rng
        side = config.size_at(draw.step)
        # Lines that move with the pixels are drawn first. Others are drawn at each size.
        moving_lines = self.lines if config.augment.moves_pixels else None
        whole = resized_image(photo, side, config.keep_aspect, moving_lines)
        whole = distort_geometry(whole, config.augment, rng)
        crop = min(config.crop or side, side)
        top, left = (int(rng.integers(length - crop + 1)) for length in whole.shape[:2])
        mirror = -1 if rng.random() < 0.5 else 1
        layers = whole[top : top + crop, left : left + crop][:, ::mirror]
        rgb = distort_colour(layers[..., :3].copy(), config.augment, rng)
        hole = self._hole(side, crop, rng)
        sample = {"image": rgb, "mask": hole}
        if (find_lines := self.lines) is None:
            return sample

        def lines_at(size: int, is_used: bool) -> np.ndarray:
            if moving_lines:
                return resize(layers[..., 3], size, size)
            # Convert fractions of the whole image's sides to fractions of the crop's.
            segments = find_lines(photo)[: None if is_used else 0].copy()
            segments[:, :4] *= np.tile(whole.shape[:2], 2) / crop
            segments[:, :4] -= np.array([top, left] * 2) / crop
            return lines_to_uint8(draw_lines(segments, size, size))[:, ::mirror].copy()

        count, size = config.predicted_count(draw.step), config.transformer.size
        is_predicted, is_resized = draw.position % config.batch_size < count, size != crop
        # All samples of a batch need the same keys, so lines that will not be used are left blank.
        sample["lines"] = lines_at(crop, not (is_predicted and is_resized))
        if crop != SIDE:
            sample["square_mask"] = square_hole(hole)
        if count and is_resized:
            sample["small_image"], sample["small_mask"] = resize_known(rgb, hole, size, size)
            sample["small_lines"] = lines_at(size, is_predicted)
        return sample

    def _hole(self, side: int, crop: int, rng: np.random.Generator) -> np.ndarray:
        """Crop a hole that was made for the whole photo, so that strokes keep their thickness."""
        for _ in range(20):
            top, left = rng.integers(side - crop + 1, size=2)
            hole = self.holes(side, rng)[top : top + crop, left : left + crop]
            if crop == side or 0.05 < hole.mean() < 0.7:
                break
        return hole.copy()


@dataclass
class ValidationSamples:
    side: int
    holes: ValidationHoles

    def __call__(self, photo: Photo, draw: Draw) -> Sample:
        return {
            "image": resized_image(photo, self.side).copy(),
            "mask": self.holes(self.side, draw),
        }


@dataclass
class TransformerSamples:
    """Samples of an image, its lines, a mask and the `unknown` part of the mask."""

    config: TsrConfig
    holes: TrainingHoles
    lines: Lines
    mask_predict_step: float

    def __call__(self, photo: Photo, draw: Draw) -> Sample:
        size, rng = self.config.transformer.size, draw.rng
        mirror = -1 if rng.random() < 0.5 else 1
        layers = resized_image(photo, size, lines=self.lines)
        layers = distort_geometry(layers, self.config.augment, rng)[:, ::mirror]
        rgb = distort_colour(layers[..., :3].copy(), self.config.augment, rng)
        hole = unknown = self.holes(size, rng)
        if draw.step >= self.mask_predict_step and rng.random() < 0.5:
            unknown = _eroded(hole, rng)
        return {"image": rgb, "lines": layers[..., 3].copy(), "mask": hole, "unknown": unknown}


@dataclass
class StructureSamples(ValidationSamples):
    """Validation samples with their `true_structure`, which shows the inside of the hole too."""

    maps: StructureMaps
    lines: Lines

    def __call__(self, photo: Photo, draw: Draw) -> Sample:
        sample = super().__call__(photo, draw)
        edges = find_edges(sample["image"], self.maps.sigma_at(self.side))
        lines = draw_lines(self.lines(photo), self.side, self.side)
        return sample | {"true_structure": stack_structure(edges, lines)}


def _eroded(hole: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    for _ in range(20):
        side = max(round(int(rng.integers(5, 26)) * len(hole) / 256), 2)
        smaller = cv2.erode(hole.view(np.uint8), np.ones((side, side), np.uint8)) > 0
        if smaller.any():
            return smaller
    return hole


@dataclass
class UpsamplerSamples:
    """Line maps at two sizes. Edges are no use, since Canny finds other ones at each size."""

    config: SsuConfig
    lines: Lines

    def __call__(self, photo: Photo, draw: Draw) -> Sample:
        segments, size = self.lines(photo), self.config.size
        small, large = (draw_lines(segments, n, n, _SSU_LINE_THRESHOLD) for n in (size, 2 * size))
        inputs = (small > 0.5).astype(np.float32) if draw.rng.random() < 0.5 else small
        return {"input": inputs, "small": small, "large": large}

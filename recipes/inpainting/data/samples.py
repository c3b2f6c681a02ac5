"""Transforms from a photo to a sample: uint8 arrays with channels last."""

from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from recipes.inpainting.config import FtrConfig, SsuConfig, TsrConfig
from recipes.inpainting.data.augmentation import distort_colour, distort_geometry
from recipes.inpainting.data.masks import TrainingHoles, ValidationHoles
from recipes.inpainting.data.splits import Lines
from recipes.inpainting.structure.hole_encoding import SIDE, square_hole
from recipes.inpainting.structure.maps import (
    draw_lines,
    find_edges,
    known_structure,
    lines_to_uint8,
    resize,
    resize_known,
    stack_structure,
)
from toolkit import Draw
from toolkit.data import Photo

Sample = dict[str, np.ndarray]
_SSU_LINE_THRESHOLD = 0.925


@lru_cache(maxsize=256)
def resized_image(photo: Photo, side: int, keep_aspect: bool = False) -> np.ndarray:
    """Return the resized photo, read-only. It is cached, as decoding would dominate a small run."""
    rgb = photo.rgb(at_least=2 * side)
    height, width = rgb.shape[:2]
    scale = side / min(height, width)
    size = (round(height * scale), round(width * scale)) if keep_aspect else (side, side)
    rgb = resize(rgb, *size)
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
        whole = resized_image(photo, side, config.keep_aspect)
        if config.augment.moves_pixels:
            whole, moved_lines = self._distorted(whole, photo, rng)
        crop = min(config.crop or side, side)
        top, left = (int(rng.integers(length - crop + 1)) for length in whole.shape[:2])
        mirror = -1 if rng.random() < 0.5 else 1
        rgb = whole[top : top + crop, left : left + crop][:, ::mirror].copy()
        rgb = distort_colour(rgb, config.augment, rng)
        hole = self._hole(side, crop, rng)
        sample = {"image": rgb, "mask": hole}
        if self.lines is None:
            return sample

        # Convert fractions of the whole image's sides to fractions of the crop's.
        segments = self.lines(photo).copy()
        segments[:, :4] *= np.tile(whole.shape[:2], 2) / crop
        segments[:, :4] -= np.array([top, left] * 2) / crop

        def lines_at(size: int, is_used: bool) -> np.ndarray:
            if config.augment.moves_pixels:
                lines = resize(moved_lines[top : top + crop, left : left + crop], size, size)
            else:
                lines = lines_to_uint8(draw_lines(segments[: None if is_used else 0], size, size))
            return lines[:, ::mirror].copy()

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

    def _distorted(
        self, rgb: np.ndarray, photo: Photo, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Distort the image, and a map of its lines as a fourth channel. Return both."""
        lines = draw_lines(self.lines(photo) if self.lines else np.zeros((0, 5)), *rgb.shape[:2])
        layers = distort_geometry(np.dstack([rgb, lines_to_uint8(lines)]), self.config.augment, rng)
        return layers[..., :3], layers[..., 3]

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
    config: TsrConfig
    holes: TrainingHoles
    lines: Lines
    mask_predict_step: float

    def __call__(self, photo: Photo, draw: Draw) -> Sample:
        size, rng = self.config.transformer.size, draw.rng
        sigma, mirror = self.config.structure.sigma_at(size), -1 if rng.random() < 0.5 else 1
        rgb = resized_image(photo, size)[:, ::mirror].copy()
        lines = draw_lines(self.lines(photo), size, size)[:, ::mirror]
        hole = unknown = self.holes(size, rng)
        if draw.step >= self.mask_predict_step and rng.random() < 0.5:
            unknown = _eroded(hole, rng)
        true = stack_structure(find_edges(rgb, sigma), lines)
        # Where the hole has shrunk, the truth stands in for what earlier rounds would have fixed.
        inputs = np.where(hole[..., None], true, known_structure(rgb, hole, lines, sigma))
        sample = {"image": rgb, "mask": hole, "unknown": unknown}
        return sample | {"structure": inputs, "true_structure": true}


@dataclass
class TransformerValidationSamples:
    config: TsrConfig
    holes: ValidationHoles
    lines: Lines

    def __call__(self, photo: Photo, draw: Draw) -> Sample:
        size = self.config.transformer.size
        sample = ValidationSamples(size, self.holes)(photo, draw)
        edges = find_edges(sample["image"], self.config.structure.sigma_at(size))
        lines = draw_lines(self.lines(photo), size, size)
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

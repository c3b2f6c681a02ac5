"""From a photo to a sample: uint8 arrays, channels last, that become floats on the device."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from recipes.inpainting.config import FtrConfig, SsuConfig, TsrConfig
from recipes.inpainting.data import Lines
from recipes.inpainting.hole_encoding import SIDE, square_hole
from recipes.inpainting.masks import TrainingHoles, ValidationHoles
from recipes.inpainting.sketches import (
    as_ink,
    draw_lines,
    find_edges,
    make_sketch,
    resize,
    resize_known,
)
from toolkit import Draw, ramp
from toolkit.data import Photo

Sample = dict[str, np.ndarray]
_SSU_LINE_THRESHOLD = 0.925


def to_floats(
    batch: Mapping[str, Tensor], layout: torch.memory_format = torch.channels_last
) -> dict[str, Tensor]:
    """Maps become `[batch, channel, height, width]` floats, and pictures lie in [0, 1]."""
    floats = dict(batch)
    for key, value in batch.items():
        if value.ndim > 2:
            value = rearrange(value if value.ndim == 4 else value[..., None], "b h w c -> b c h w")
            value = value.to(torch.float32, memory_format=layout)
            floats[key] = value / 255 if key.endswith(("image", "sketch", "lines")) else value
    return floats


@lru_cache(maxsize=256)
def resized_photo(photo: Photo, side: int, keep_aspect: bool = False) -> np.ndarray:
    """Remembered, as decoding would be much of a small run's time. Do not write to it."""
    rgb = photo.rgb(at_least=2 * side)
    height, width = rgb.shape[:2]
    scale = side / min(height, width)
    return resize(
        rgb, *((round(height * scale), round(width * scale)) if keep_aspect else (side, side))
    )


def side_at(config: FtrConfig, step: int) -> int:
    """The training size: constant, or from `max_size` down to `size` and up again, in eights."""
    if not config.max_size:
        return config.size
    height = abs(2 * (step % config.size_period) / config.size_period - 1)
    levels = (config.max_size - config.size) // 8
    return config.size + 8 * min(int(height * (levels + 1)), levels)


def predicted_count(config: FtrConfig, step: int) -> int:
    """How many of a batch's samples, from its start, get TSR's sketch instead of the true one."""
    if config.lama or step < config.mix_start:
        return 0
    return max(int(config.batch_size * ramp(step + 1, config.mix_start, config.mix_end)), 2)


def known_sketch(rgb: np.ndarray, hole: np.ndarray, lines: np.ndarray, sigma: float) -> np.ndarray:
    """What TSR is given. Edges found in the whole photo would betray what the hole holds."""
    return make_sketch(find_edges(rgb, sigma, hole), lines * ~hole)


@dataclass
class InpaintingSamples:
    """For ZITS it adds only the lines. `guidance.py` finds the rest for a whole batch."""

    config: FtrConfig
    holes: TrainingHoles
    lines: Lines | None

    def __call__(self, photo: Photo, draw: Draw) -> Sample:
        config, rng = self.config, draw.rng
        side = side_at(config, draw.step)
        whole = resized_photo(photo, side, config.keep_aspect)
        crop = min(config.crop or side, side)
        top, left = (int(rng.integers(length - crop + 1)) for length in whole.shape[:2])
        mirror = -1 if rng.random() < 0.5 else 1
        rgb = whole[top : top + crop, left : left + crop][:, ::mirror].copy()
        hole = self._hole(side, crop, rng)
        sample = {"image": rgb, "mask": hole}
        if self.lines is None:
            return sample

        # The segments in the crop's own fractions.
        segments = self.lines(photo).copy()
        segments[:, :4] *= np.tile(whole.shape[:2], 2) / crop
        segments[:, :4] -= np.array([top, left] * 2) / crop

        def lines_at(size: int, is_used: bool) -> np.ndarray:
            lines = as_ink(draw_lines(segments[: None if is_used else 0], size, size))
            return lines[:, ::mirror].copy()

        count, size = predicted_count(config, draw.step), config.transformer.size
        is_predicted, is_resized = draw.position % config.batch_size < count, size != crop
        sample["lines"] = lines_at(crop, not (is_predicted and is_resized))
        if crop != SIDE:
            sample["square_mask"] = square_hole(hole)
        if count and is_resized:
            sample["small_image"], sample["small_mask"] = resize_known(rgb, hole, size, size)
            sample["small_lines"] = lines_at(size, is_predicted)
        return sample

    def _hole(self, side: int, crop: int, rng: np.random.Generator) -> np.ndarray:
        """Cut from a hole for the whole photo, so that strokes keep their thickness."""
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
        return {"image": resized_photo(photo, self.side), "mask": self.holes(self.side, draw)}


@dataclass
class TransformerSamples:
    config: TsrConfig
    holes: TrainingHoles
    lines: Lines
    mask_predict_step: float

    def __call__(self, photo: Photo, draw: Draw) -> Sample:
        size, rng = self.config.transformer.size, draw.rng
        sigma, mirror = self.config.sketches.sigma_at(size), -1 if rng.random() < 0.5 else 1
        rgb = resized_photo(photo, size)[:, ::mirror].copy()
        lines = draw_lines(self.lines(photo), size, size)[:, ::mirror]
        hole = unknown = self.holes(size, rng)
        if draw.step >= self.mask_predict_step and rng.random() < 0.5:
            unknown = _eroded(hole, rng)
        true = make_sketch(find_edges(rgb, sigma), lines)
        # Where the hole has shrunk, the truth stands in for what earlier rounds would have fixed.
        given = np.where(hole[..., None], true, known_sketch(rgb, hole, lines, sigma))
        return {
            "image": rgb,
            "mask": hole,
            "unknown": unknown,
            "sketch": given,
            "true_sketch": true,
        }


@dataclass
class TransformerValidationSamples:
    config: TsrConfig
    holes: ValidationHoles
    lines: Lines

    def __call__(self, photo: Photo, draw: Draw) -> Sample:
        size = self.config.transformer.size
        sample = ValidationSamples(size, self.holes)(photo, draw)
        edges = find_edges(sample["image"], self.config.sketches.sigma_at(size))
        return {
            **sample,
            "true_sketch": make_sketch(edges, draw_lines(self.lines(photo), size, size)),
        }


def _eroded(hole: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    for _ in range(20):
        side = max(round(int(rng.integers(5, 26)) * len(hole) / 256), 2)
        smaller = cv2.erode(hole.view(np.uint8), np.ones((side, side), np.uint8)) > 0
        if smaller.any():
            return smaller
    return hole


@dataclass
class UpsamplerSamples:
    """Lines alone, since Canny's edges at two sizes are not the same edges."""

    config: SsuConfig
    lines: Lines

    def __call__(self, photo: Photo, draw: Draw) -> Sample:
        segments, size = self.lines(photo), self.config.size
        small, large = (draw_lines(segments, n, n, _SSU_LINE_THRESHOLD) for n in (size, 2 * size))
        given = (small > 0.5).astype(np.float32) if draw.rng.random() < 0.5 else small
        return {"given": given, "small": small, "large": large}

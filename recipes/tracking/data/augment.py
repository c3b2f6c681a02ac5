"""Photometric augmentations: colour, blur, noise and weather. None of them moves a box."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np
from einops import rearrange
from numpy.random import Generator

Augmentation = Callable[[np.ndarray, Generator], np.ndarray]
_LEVELS = np.linspace(0, 1, 256)
_SEPIA = np.array([[0.393, 0.769, 0.189], [0.349, 0.686, 0.168], [0.272, 0.534, 0.131]])


def augment(crops: Sequence[np.ndarray], rng: Generator) -> list[np.ndarray]:
    """Apply one colour change to all of a sample's crops, then degrade each independently."""
    shared_seed = rng.integers(2**63)
    recoloured = [_apply(_SHARED, crop, np.random.default_rng(shared_seed)) for crop in crops]
    return [_apply(_SEPARATE, crop, rng) for crop in recoloured]


def _apply(
    groups: Sequence[tuple[float, Sequence[Augmentation]]], image: np.ndarray, rng: Generator
) -> np.ndarray:
    for probability, choices in groups:
        if rng.random() < probability:
            image = choices[int(rng.integers(len(choices)))](image, rng)
    return image


def _to_uint8(values: np.ndarray) -> np.ndarray:
    return values.round().clip(0, 255).astype(np.uint8)


def _map_levels(image: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Map the 256 levels to new ones between 0 and 1: `[256]`, or `[256, 3]` by channel."""
    return cv2.LUT(image, _to_uint8(255 * levels).reshape(256, 1, -1))


def _grey(image: np.ndarray, rng: Generator) -> np.ndarray:
    return cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def _sepia(image: np.ndarray, rng: Generator) -> np.ndarray:
    return cv2.transform(image, _SEPIA)


def _local_contrast(image: np.ndarray, rng: Generator) -> np.ndarray:
    lab = cv2.cvtColor(image, cv2.COLOR_RGB2LAB)
    lab[..., 0] = cv2.createCLAHE(rng.uniform(1, 2)).apply(lab[..., 0].copy())
    return cv2.cvtColor(lab, cv2.COLOR_LAB2RGB)


def _brightness_and_contrast(image: np.ndarray, rng: Generator) -> np.ndarray:
    return _map_levels(image, _LEVELS * rng.uniform(0.8, 1.2) + rng.uniform(-0.2, 0.2))


def _emboss(image: np.ndarray, rng: Generator) -> np.ndarray:
    share, depth = rng.uniform(0.2, 0.5), rng.uniform(0.2, 0.7)
    kernel = share * np.array([[-1 - depth, -depth, 0], [-depth, 0, depth], [0, depth, 1 + depth]])
    kernel[1, 1] = 1
    return cv2.filter2D(image, -1, kernel)


def _gamma(image: np.ndarray, rng: Generator) -> np.ndarray:
    return _map_levels(image, _LEVELS ** rng.uniform(0.8, 1.2))


def _hsv(image: np.ndarray, hue: float, gains: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    levels = np.column_stack([(_LEVELS + hue) % 1, _LEVELS[:, None] * gains + offsets])
    changed = _map_levels(cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL), levels)
    return cv2.cvtColor(changed, cv2.COLOR_HSV2RGB_FULL)


def _hsv_shift(image: np.ndarray, rng: Generator) -> np.ndarray:
    hue, *offsets = rng.uniform(-1, 1, 3) * [20 / 180, 30 / 255, 20 / 255]
    return _hsv(image, hue, np.ones(2), np.array(offsets))


def _colour_jitter(image: np.ndarray, rng: Generator) -> np.ndarray:
    image = _map_levels(image, 0.5 + (_LEVELS - 0.5) * rng.uniform(0.8, 1.2))
    return _hsv(image, rng.uniform(-0.2, 0.2), rng.uniform(0.8, 1.2, 2), np.zeros(2))


def _rgb_shift(image: np.ndarray, rng: Generator) -> np.ndarray:
    return _map_levels(image, _LEVELS[:, None] + rng.uniform(-20, 20, 3) / 255)


def _equalise(image: np.ndarray, rng: Generator) -> np.ndarray:
    return cv2.merge([cv2.equalizeHist(channel) for channel in cv2.split(image)])


def _tone_curve(image: np.ndarray, rng: Generator) -> np.ndarray:
    low, high = rng.normal([0.25, 0.75], 0.1).clip(0, 1)
    rest = 1 - _LEVELS
    return _map_levels(image, 3 * rest * _LEVELS * (rest * low + _LEVELS * high) + _LEVELS**3)


def _kernel_side(image: np.ndarray, rng: Generator) -> int:
    """Draw a blur's side: up to 7 pixels in crops of the paper's sizes, and 5 in smaller ones."""
    return int(rng.choice([3, 5, 7] if len(image) >= 128 else [3, 5]))


def _box_blur(image: np.ndarray, rng: Generator) -> np.ndarray:
    return cv2.blur(image, [_kernel_side(image, rng)] * 2)


def _gaussian_blur(image: np.ndarray, rng: Generator) -> np.ndarray:
    return cv2.GaussianBlur(image, [_kernel_side(image, rng)] * 2, 0)


def _median_blur(image: np.ndarray, rng: Generator) -> np.ndarray:
    # OpenCV's median is twenty times slower beyond 5 pixels.
    return cv2.medianBlur(image, min(_kernel_side(image, rng), 5))


def _motion_blur(image: np.ndarray, rng: Generator) -> np.ndarray:
    side = _kernel_side(image, rng)
    end = rng.permutation([0, int(rng.integers(side))])
    streak = cv2.line(np.zeros((side, side)), end.tolist(), (side - 1 - end).tolist(), 1)
    return cv2.filter2D(image, -1, streak / streak.sum())


def _glass_blur(image: np.ndarray, rng: Generator) -> np.ndarray:
    grid = rearrange(np.indices(image.shape[:2], np.float32)[::-1], "xy h w -> h w xy")
    sources = np.ascontiguousarray(grid + 4 * rng.random(grid.shape, np.float32) - 2)
    scattered = cv2.remap(image, sources, None, cv2.INTER_NEAREST, borderMode=cv2.BORDER_REFLECT)  # type: ignore[call-overload]
    return cv2.GaussianBlur(scattered, (0, 0), 0.7)


def _noise(image: np.ndarray, rng: Generator) -> np.ndarray:
    deviation = rng.uniform(10, 35) ** 0.5
    return _to_uint8(image + deviation * rng.standard_normal(image.shape, np.float32))


def _sensor_noise(image: np.ndarray, rng: Generator) -> np.ndarray:
    grain = rng.standard_normal((*image.shape[:2], 1), np.float32)
    return _to_uint8(image + rng.uniform(0.1, 0.5) * np.sqrt(image, dtype=np.float32) * grain)


def _jpeg(image: np.ndarray, rng: Generator) -> np.ndarray:
    _, encoded = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(50, 101))])
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))


def _gain(image: np.ndarray, rng: Generator) -> np.ndarray:
    return _map_levels(image, _LEVELS * rng.uniform(0.9, 1.1))


def _rain(image: np.ndarray, rng: Generator) -> np.ndarray:
    starts = rng.integers(len(image), size=(image.size // 1800, 1, 2))
    streaks = starts + np.array([[0, 0], [rng.integers(-10, 11), 20]]) * len(image) // 256
    wet = cv2.polylines(image.copy(), list(streaks.astype(np.int32)), False, (200, 200, 200))
    return _map_levels(cv2.blur(wet, (3, 3)), 0.7 * _LEVELS)


def _shadow(image: np.ndarray, rng: Generator) -> np.ndarray:
    corners = rng.integers([0, len(image) // 2], len(image), (5, 2), np.int32)
    return image >> cv2.fillPoly(np.zeros_like(image), [corners], (1, 1, 1))


def _half_resolution(image: np.ndarray, rng: Generator) -> np.ndarray:
    return cv2.resize(image[::2, ::2], image.shape[1::-1], interpolation=cv2.INTER_NEAREST)


# Each group is applied with its probability, as one of its members chosen at random.
_COLOURS = (
    *(_local_contrast, _brightness_and_contrast, _emboss, _gamma, _hsv_shift),
    *(_rgb_shift, _equalise, _colour_jitter, _tone_curve),
)
_SHARED = ((0.5, _COLOURS), (0.05, (_grey, _sepia)))
_SEPARATE = (
    (0.2, (_box_blur, _motion_blur, _median_blur, _gaussian_blur, _glass_blur)),
    (0.2, (_noise, _jpeg, _sensor_noise, _gain)),
    (0.05, (_rain, _shadow)),
    (0.2, (_half_resolution,)),
)

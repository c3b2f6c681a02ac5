"""LaMa's `distortions` (Suvorov et al., 2022), on uint8 RGB, with all randomness from `rng`."""

import cv2
import numpy as np

from recipes.inpainting.config import Augment

_BORDER = cv2.BORDER_REFLECT_101


def distort_geometry(rgb: np.ndarray, limits: Augment, rng: np.random.Generator) -> np.ndarray:
    """Apply perspective, a scaled rotation and lens distortion, each half of the time."""
    height, width = rgb.shape[:2]
    size, centre = (width, height), ((width - 1) / 2, (height - 1) / 2)
    matrix: np.ndarray = np.eye(3)
    if _happens(limits.perspective, rng):
        frame = np.array([(0, 0), (width, 0), (width, height), (0, height)], np.float32)
        shifts = np.abs(rng.normal(0, rng.uniform(0, limits.perspective), (4, 2))).clip(max=0.3)
        corners = frame + shifts * np.sign(centre - frame) * size
        matrix = cv2.getPerspectiveTransform(corners.astype(np.float32), frame)
    if _happens(limits.scale or limits.rotation, rng):
        angle, scale = _within(limits.rotation, rng), 1 + _within(limits.scale, rng)
        matrix = np.vstack([cv2.getRotationMatrix2D(centre, angle, scale), (0, 0, 1)]) @ matrix
    if not np.array_equal(matrix, np.eye(3)):
        rgb = cv2.warpPerspective(rgb, matrix, size, borderMode=_BORDER)
    if _happens(limits.optical, rng):
        camera = np.array([(width, 0, centre[0]), (0, height, centre[1]), (0, 0, 1)])
        radial = _within(limits.optical, rng)
        x, y = cv2.initUndistortRectifyMap(
            camera, np.array([radial, radial, 0, 0]), np.eye(3), camera, size, cv2.CV_32FC1
        )
        rgb = cv2.remap(rgb, x, y, cv2.INTER_LINEAR, borderMode=_BORDER)
    return rgb


def distort_colour(rgb: np.ndarray, limits: Augment, rng: np.random.Generator) -> np.ndarray:
    """Apply CLAHE, brightness and contrast, and shifts in HSV, each half of the time."""
    if _happens(limits.clahe, rng):
        lab = cv2.cvtColor(rgb, cv2.COLOR_RGB2LAB)
        lab[..., 0] = cv2.createCLAHE(rng.uniform(1, limits.clahe)).apply(lab[..., 0])
        rgb = cv2.cvtColor(lab, cv2.COLOR_LAB2RGB)
    if _happens(limits.brightness or limits.contrast, rng):
        gain, offset = 1 + _within(limits.contrast, rng), 255 * _within(limits.brightness, rng)
        rgb = cv2.LUT(rgb, (np.arange(256) * gain + offset).round().clip(0, 255).astype(np.uint8))
    if _happens(limits.hue or limits.saturation or limits.value, rng):
        shifts = [round(_within(top, rng)) for top in (limits.hue, limits.saturation, limits.value)]
        hsv = cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV)
        shifted: np.ndarray = hsv + np.array(shifts, np.int16)
        shifted[..., 0] %= 180
        shifted[..., 1] *= hsv[..., 1] > 0  # Grey has no hue, and would turn red.
        rgb = cv2.cvtColor(shifted.clip(0, 255).astype(np.uint8), cv2.COLOR_HSV2RGB)
    return rgb


def _happens(limit: float, rng: np.random.Generator) -> bool:
    """Toss a coin. A limit of 0 draws nothing, so it leaves the rest of the sample as it was."""
    return bool(limit) and rng.random() < 0.5


def _within(limit: float, rng: np.random.Generator) -> float:
    return rng.uniform(-limit, limit)

"""How near a filled picture is to the true one. Pictures are uint8 RGB."""

import math

import cv2
import numpy as np
from skimage.metrics import structural_similarity

# Upper ends, in per cent of the picture.
_HOLE_SIZES = (10, 20, 30, 40, 50, 100)


def score(true: np.ndarray, filled: np.ndarray, hole: np.ndarray) -> dict[str, float]:
    """PSNR and SSIM of the whole picture, and the mean absolute error in the hole, on [0, 1]."""
    error = (filled.astype(np.float64) - true) / 255
    return {
        "psnr": -10 * math.log10(max(np.mean(error**2), 1e-10)),
        "ssim": structural_similarity(true, filled, channel_axis=2, data_range=255),
        "hole_l1": np.abs(error[hole]).mean(),
    }


def zits_scores(true: np.ndarray, filled: np.ndarray) -> dict[str, float]:
    """The original program's figures: PSNR a decibel too high, and SSIM over twice the range."""
    # It reads RGB as BGR, hence the order of the weights.
    grey = [picture @ np.array([0.0721, 0.7154, 0.2125]) / 255 for picture in (true, filled)]
    return {
        "zits_psnr": 1 - 10 * math.log10(np.mean((filled / 255 - true / 255) ** 2) + 1e-7),
        "zits_ssim": structural_similarity(*grey, data_range=2),
    }


def telea(rgb: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """OpenCV's fast-marching method, the baseline that needs no training."""
    return cv2.inpaint(rgb * ~hole[..., None], hole.view(np.uint8), 3, cv2.INPAINT_TELEA)


def by_hole_size(tasks: list[dict]) -> list[tuple[str, list[dict]]]:
    """The records in each band of hole size that has any, under a name such as "10-20"."""
    bands = [
        (f"{low}-{high}", [task for task in tasks if low < 100 * task["hole"] <= high])
        for low, high in zip((0, *_HOLE_SIZES), _HOLE_SIZES, strict=False)
    ]
    return [(name, members) for name, members in bands if members]


def count_matches(name: str, found: np.ndarray, true: np.ndarray) -> dict[str, int]:
    """Pixel counts for `match_scores`, from uint8 strengths."""
    found, true = found > 127, true > 127
    counts = {"found": found.sum(), "true": true.sum(), "matched": (found & true).sum()}
    return {f"{name}_{key}": int(count) for key, count in counts.items()}


def match_scores(name: str, counts: dict[str, float]) -> dict[str, float]:
    """Precision, recall and F1 of counts pooled over photos, as a hole may hold no line."""
    found, true, matched = (counts[f"{name}_{key}"] for key in ("found", "true", "matched"))
    return {
        f"{name}_precision": matched / (found or 1),
        f"{name}_recall": matched / (true or 1),
        f"{name}_f1": 2 * matched / (found + true or 1),
    }

"""Scores of a filled image against the true one. Images are uint8 RGB."""

import math
from collections.abc import Collection
from typing import Any

import cv2
import numpy as np
import torch
from einops import rearrange
from skimage.metrics import structural_similarity
from torch import Tensor, nn
from torch.nn import functional as F

from recipes.inpainting.networks.fills import smooth_fill
from recipes.inpainting.networks.tensors import to_uint8
from toolkit import UserError

DINO = "facebook/dinov2-small"
# The bands of hole size end at these percentages of the image.
_HOLE_SIZES = (10, 20, 30, 40, 50, 100)


def psnr(true: np.ndarray, filled: np.ndarray) -> float:
    return -10 * math.log10(max(np.mean((filled / 255 - true / 255) ** 2), 1e-10))


def score(true: np.ndarray, filled: np.ndarray, hole: np.ndarray) -> dict[str, float]:
    """Return the whole image's PSNR and SSIM, and the hole's mean absolute error on [0, 1]."""
    error = (filled.astype(np.float64) - true) / 255
    return {
        "psnr": psnr(true, filled),
        "ssim": structural_similarity(true, filled, channel_axis=2, data_range=255),
        "hole_l1": np.abs(error[hole]).mean(),
    }


def zits_scores(true: np.ndarray, filled: np.ndarray) -> dict[str, float]:
    """Return the original's figures: PSNR a decibel too high, and SSIM over twice the range."""
    # It reads RGB as BGR, hence the order of the weights.
    grey = [image @ np.array([0.0721, 0.7154, 0.2125]) / 255 for image in (true, filled)]
    return {
        "zits_psnr": 1 - 10 * math.log10(np.mean((filled / 255 - true / 255) ** 2) + 1e-7),
        "zits_ssim": structural_similarity(*grey, data_range=2),
    }


def telea(rgb: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """Fill the hole by OpenCV's fast-marching method, a baseline that needs no training."""
    return cv2.inpaint(rgb * ~hole[..., None], hole.view(np.uint8), 3, cv2.INPAINT_TELEA)


def baseline_scores(true: np.ndarray, hole: np.ndarray) -> dict[str, float]:
    """Score Telea's method as `telea_*`, and the smooth fill as `fill_*`."""
    image = rearrange(torch.from_numpy(true / np.float32(255)), "h w c -> 1 c h w")
    (smooth,) = to_uint8(smooth_fill(image, torch.from_numpy(hole)[None, None].float()))
    fills = {"telea": telea(true, hole), "fill": np.where(hole[..., None], smooth, true)}
    return {
        f"{name}_{key}": value
        for name, filled in fills.items()
        for key, value in score(true, filled, hole).items()
    }


def group_by_hole_size(tasks: list[dict]) -> list[tuple[str, list[dict]]]:
    """Group the records into bands of hole size, under names such as "10-20". Omit empty bands."""
    bands = [
        (f"{low}-{high}", [task for task in tasks if low < 100 * task["hole"] <= high])
        for low, high in zip((0, *_HOLE_SIZES), _HOLE_SIZES, strict=False)
    ]
    return [(name, members) for name, members in bands if members]


def count_matches(name: str, found: np.ndarray, true: np.ndarray) -> dict[str, int]:
    """Count the pixels that `match_scores` needs, from uint8 strengths."""
    found, true = found > 127, true > 127
    counts = {"found": found.sum(), "true": true.sum(), "matched": (found & true).sum()}
    return {f"{name}_{key}": int(count) for key, count in counts.items()}


def match_scores(name: str, counts: dict[str, float]) -> dict[str, float]:
    """Return precision, recall and F1 from counts pooled over photos, as holes may lack lines."""
    found, true, matched = (counts[f"{name}_{key}"] for key in ("found", "true", "matched"))
    return {
        f"{name}_precision": matched / (found or 1),
        f"{name}_recall": matched / (true or 1),
        f"{name}_f1": 2 * matched / (found + true or 1),
    }


class DinoFeatures(nn.Module):
    def __init__(self) -> None:
        from transformers import AutoModel

        super().__init__()
        self.network = AutoModel.from_pretrained(DINO)
        self.num_features = self.network.config.hidden_size

    def forward(self, images: Tensor) -> Tensor:
        images = F.interpolate(images / 255, 224, mode="bicubic", antialias=True)
        mean = images.new_tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
        std = images.new_tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
        return self.network(pixel_values=(images - mean) / std).pooler_output


def _build_metric(name: str) -> Any:
    try:
        from torchmetrics.image.fid import FrechetInceptionDistance
        from torchmetrics.image.lpip import LearnedPerceptualImagePatchSimilarity

        if name == "lpips":
            return LearnedPerceptualImagePatchSimilarity("alex", normalize=True)
        return FrechetInceptionDistance(DinoFeatures() if name == "dino" else 2048)
    except ImportError:
        raise UserError(
            f"the score {name} needs the `scores` extra: pip install '.[scores]'"
        ) from None
    except OSError as error:
        raise UserError(
            f"the network for the score {name} could not be downloaded: {error}"
        ) from None


class LearnedScores:
    """LPIPS, FID and the Fréchet distance on DINOv2 features. Building it downloads them."""

    def __init__(self, names: Collection[str], device: torch.device) -> None:
        # The Fréchet distances sum in float64, which Apple's GPUs lack.
        self._device = device = torch.device("cpu") if device.type == "mps" else device
        wanted = (name for name in ("lpips", "fid", "dino") if name in names)
        self._distances = {name: _build_metric(name).to(device).eval() for name in wanted}
        self._lpips = self._distances.pop("lpips", None)

    @torch.no_grad()
    def add(self, true: np.ndarray, filled: np.ndarray) -> dict[str, float]:
        """Take in one pair of uint8 images, and return the scores that a single pair has."""
        pair = rearrange(torch.from_numpy(np.stack([true, filled])), "n h w c -> n 1 c h w")
        real, fake = pair.to(self._device)
        for distance in self._distances.values():
            distance.update(real, real=True)
            distance.update(fake, real=False)
        return {"lpips": self._lpips(fake / 255, real / 255).item()} if self._lpips else {}

    def finish(self, count: int) -> dict[str, float]:
        """Return the distances over all processes' `count` pairs. Every process must call it."""
        values = {}
        for name, distance in self._distances.items():
            if count > 1:
                values["dino_fd" if name == "dino" else name] = distance.compute().item()
            distance.reset()
        return values

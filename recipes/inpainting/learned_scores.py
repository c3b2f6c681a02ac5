"""Scores from pretrained networks: LPIPS, FID, and the Fréchet distance on DINOv2 features."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from toolkit import UserError

DINO = "facebook/dinov2-small"


class DinoFeatures(nn.Module):
    def __init__(self) -> None:
        from transformers import AutoModel

        super().__init__()
        self.network = AutoModel.from_pretrained(DINO)
        self.num_features = self.network.config.hidden_size

    def forward(self, pictures: Tensor) -> Tensor:
        images = F.interpolate(pictures / 255, 224, mode="bicubic", antialias=True)
        mean, std = images.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[
            ..., None, None
        ]
        return self.network(pixel_values=(images - mean) / std).pooler_output


def _build(name: str) -> Any:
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
    """Built before any long work, so that a failed download costs nothing."""

    def __init__(self, names: Collection[str], device: torch.device) -> None:
        self._device = device
        wanted = (name for name in ("lpips", "fid", "dino") if name in names)
        self._distances = {name: _build(name).to(device).eval() for name in wanted}
        self._lpips = self._distances.pop("lpips", None)

    @torch.no_grad()
    def add(self, true: np.ndarray, filled: np.ndarray) -> dict[str, float]:
        """Take in one pair of uint8 pictures, and return the scores that a single pair has."""
        pair = rearrange(torch.from_numpy(np.stack([true, filled])), "n h w c -> n 1 c h w")
        real, fake = pair.to(self._device)
        for distance in self._distances.values():
            distance.update(real, real=True)
            distance.update(fake, real=False)
        return {"lpips": self._lpips(fake / 255, real / 255).item()} if self._lpips else {}

    def finish(self, count: int) -> dict[str, float]:
        """The distances over all processes' `count` pairs. Every process must call it."""
        keys = {"fid": "fid", "dino": "dino_fd"}
        values = {
            keys[name]: one.compute().item() for name, one in self._distances.items() if count > 1
        }
        for distance in self._distances.values():
            distance.reset()
        return values

"""SSU, ZITS's structure upsampler, which doubles an edge or line map and keeps it sharp."""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from recipes.inpainting.networks.shapes import UpsamplerShape


class StructureUpsampler(nn.Module):
    def __init__(self, shape: UpsamplerShape) -> None:
        super().__init__()
        width = shape.width
        self.convs = nn.Sequential(
            *(nn.ReflectionPad2d(3), nn.Conv2d(1, width, 7), nn.ReLU()),
            *(nn.Conv2d(width, width, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(width, width, 3, padding=1), nn.ReLU()),
            nn.Conv2d(width, 1, 3, padding=1),
        )
        self.out = nn.Sequential(
            nn.Conv2d(1, width // 2, 4, 2, 1), nn.ReLU(), nn.Conv2d(width // 2, 1, 3, padding=1)
        )

    def forward(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits at twice the size, and the auxiliary head's at the input's size."""
        logits = self._doubled(maps)
        return logits, self.out(logits)

    def _doubled(self, maps: Tensor) -> Tensor:
        return self.convs(F.interpolate(maps, scale_factor=2, mode="bilinear"))

    def enlarge(self, structure: Tensor, shift: float = 2, gain: float = 2) -> Tensor:
        """Double each channel's size. `shift` thickens the lines, and `gain` sharpens them."""
        logits = self._doubled(rearrange(structure, "b c h w -> (b c) 1 h w"))
        logits = rearrange(logits.float(), "(b c) 1 h w -> b c h w", b=len(structure))
        return torch.sigmoid((logits + shift) * gain)

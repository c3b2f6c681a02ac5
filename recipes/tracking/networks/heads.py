"""Correlating the template with the search region, and reading scores and boxes from that."""

import math
from collections import OrderedDict

import torch
from einops import einsum, rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from recipes.tracking.config import ModelConfig
from recipes.tracking.networks.layers import MixedFiltration, Tower, separable

_BOX_LAYERS = 4
# Scales cosines to about the spread of the batch-normalised features concatenated with them.
_COSINE_GAIN = 4.0


def correlate(template: Tensor, search: Tensor) -> Tensor:
    """One map for each cell of the template: its dot product with each cell of the search."""
    return einsum(template.flatten(2), search, "b c t, b c h w -> b t h w")


def centred(maps: Tensor) -> Tensor:
    """Shift each template cell's map by that cell's offset, so that all peak at the centre."""
    cells, side = math.isqrt(maps.shape[1]), maps.shape[2]
    padded = F.pad(maps, [cells // 2, (cells - 1) // 2] * 2)
    rows = torch.arange(cells, device=maps.device)[:, None] + torch.arange(side, device=maps.device)
    flat = rows[:, None, :, None] * padded.shape[3] + rows[None, :, None, :]
    sources = rearrange(flat, "ty tx h w -> 1 (ty tx) (h w)").expand(len(maps), -1, -1)
    return padded.flatten(2).gather(2, sources).view(maps.shape)


def _encoder(width: int) -> nn.Module:
    return nn.Sequential(OrderedDict(matrix11_s=Tower(width, width, bias=False)))


class _Merge(nn.Module):
    """Fuses the correlation maps with the search features."""

    def __init__(self, maps: int, config: ModelConfig) -> None:
        super().__init__()
        self.enc = Tower(maps + config.width, config.width)
        self.att = MixedFiltration(config.width, 1) if config.head_filtration else nn.Identity()

    def forward(self, maps: Tensor, search: Tensor, adaptation: float) -> Tensor:
        return self.att(self.enc(torch.cat([maps, search], dim=1), adaptation))


class Heads(nn.Module):
    """For each cell, a logit and the distances to the box's left, top, right and bottom."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, maps = config.width, (config.template_size // config.stride) ** 2
        self.is_cosine, self.output_scale = config.correlation == "cosine", config.output_scale
        if self.is_cosine:
            maps *= 2
        else:
            self.cls_encode, self.reg_encode = _encoder(width), _encoder(width)
        self.cls_dw, self.reg_dw = _Merge(maps, config), _Merge(maps, config)
        self.cls_tower = Tower(width, width, config.score_layers)
        self.bbox_tower = Tower(width, width, _BOX_LAYERS)
        self.cls_pred, self.bbox_pred = separable(width, 1), separable(width, 4)
        self.adjust = nn.Parameter(torch.full((1,), config.output_scale))
        # Start at the size that a target usually has: tiny boxes give the IoU little gradient.
        half_side = config.search_size / (1 + 2 * config.search_context) / 2
        self.bias = nn.Parameter(torch.full((1, 4, 1, 1), math.log(half_side)))

    def forward(
        self, mixed_template: Tensor, mixed_search: Tensor, search: Tensor, adaptation: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        if self.is_cosine:
            maps = correlate(_COSINE_GAIN * F.normalize(mixed_template), F.normalize(mixed_search))
            score_maps = box_maps = torch.cat([maps, centred(maps)], dim=1)
        else:
            score_maps = correlate(mixed_template, self.cls_encode(mixed_search))
            box_maps = correlate(mixed_template, self.reg_encode(mixed_search))
        scores = self.cls_tower(self.cls_dw(score_maps, search, adaptation), adaptation)
        boxes = self.bbox_tower(self.reg_dw(box_maps, search, adaptation), adaptation)
        logits = self.output_scale * self.cls_pred(scores).float()
        return logits, torch.exp(self.adjust * self.bbox_pred(boxes).float() + self.bias)

"""The score and box heads, and their layers: filtration, towers and test-time adaptation."""

import math
from collections import OrderedDict
from typing import Any

import torch
from einops import einsum, rearrange
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F

from recipes.tracking.config import ModelConfig

_BOX_LAYERS = {"siamabc": 4, "fear": 2}
# This gives cosines about the spread of the batch-normalised features concatenated with them.
_COSINE_GAIN = 4.0


class MixedFiltration(nn.Module):
    """The paper's fast mixed filtration: channel and spatial attention on shared values."""

    def __init__(self, channels: int, reduction: int) -> None:
        super().__init__()
        hidden = channels // reduction
        self.wv = nn.Conv2d(channels, hidden, 1)
        self.ch_wq = nn.Conv2d(channels, 1, 1)
        self.ch_wz = nn.Conv2d(hidden, channels, 1)
        self.ln = nn.LayerNorm(channels)
        self.sp_wq = nn.Conv2d(channels, hidden, 1)

    def forward(self, x: Tensor) -> Tensor:
        values = self.wv(x).flatten(2)
        over_positions = self.ch_wq(x).flatten(1).softmax(1)
        summary = einsum(values, over_positions, "b c p, b p -> b c")
        channel_gate = self.ln(self.ch_wz(summary[..., None, None]).flatten(1)).sigmoid()
        # The paper pools after `sp_wq`. That layer is linear, so pooling first is equal and faster.
        over_channels = self.sp_wq(x.mean((2, 3), keepdim=True)).flatten(1).softmax(1)
        spatial_gate = einsum(values, over_channels, "b c p, b c -> b p").sigmoid()
        spatial_gate = rearrange(spatial_gate, "b (h w) -> b 1 h w", h=x.shape[2])
        return (channel_gate[..., None, None] + spatial_gate) * x


def separable(inputs: int, outputs: int, bias: bool = True) -> nn.Sequential:
    depthwise = nn.Conv2d(inputs, inputs, 3, padding=1, groups=inputs, bias=bias)
    pointwise = nn.Conv2d(inputs, outputs, 1, bias=bias)
    return nn.Sequential(OrderedDict(depthwise=depthwise, pointwise=pointwise))


class Tower(nn.Sequential):
    """Separable convolution, batch norm and ReLU, `depth` times."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, bias: bool = True) -> None:
        super().__init__()
        for channels in (inputs, *[outputs] * (depth - 1)):
            self.extend([separable(channels, outputs, bias), nn.BatchNorm2d(outputs), nn.ReLU()])

    def forward(self, x: Tensor, adaptation: float = 0.0) -> Tensor:
        for layer in self:
            adapts = adaptation and isinstance(layer, nn.BatchNorm2d)
            x = adapted_norm(layer, x, adaptation) if adapts else layer(x)
        return x


def adapted_statistics(norm: Any, x: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Blend each sample's mean and variance, by `share`, with the running ones."""
    # This is written out because `torch.var_mean` is ten times slower on a CPU.
    mean = x.mean((2, 3), dtype=norm.running_mean.dtype)
    variance = (x - mean[..., None, None]).square().sum((2, 3)) / (x.shape[2] * x.shape[3] - 1)
    return norm.running_mean.lerp(mean, share), norm.running_var.lerp(variance, share)


def adapted_norm(norm: Any, x: Tensor, share: float) -> Tensor:
    """Apply the paper's test-time adaptation. The layer's running statistics do not change."""
    mean, variance = adapted_statistics(norm, x, share)
    if type(norm) is not nn.BatchNorm2d or not norm.affine:
        # The formula below is only the plain layer's, so call this one with each sample's values.
        buffers = [{"running_mean": mean[i], "running_var": variance[i]} for i in range(len(x))]
        return torch.cat([functional_call(norm, buffers[i], x[i : i + 1]) for i in range(len(x))])
    scale = norm.weight * torch.rsqrt(variance + norm.eps)
    return x * scale[..., None, None] + (norm.bias - mean * scale)[..., None, None]


def correlate(template: Tensor, search: Tensor) -> Tensor:
    """Return a map for each template cell: its dot product with each cell of the search."""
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
    """The fusion of the correlation maps with the search features."""

    def __init__(self, maps: int, config: ModelConfig) -> None:
        super().__init__()
        self.enc = Tower(maps + config.width, config.width)
        self.att = MixedFiltration(config.width, 1) if config.head_filtration else nn.Identity()

    def forward(self, parts: list[Tensor], adaptation: float) -> Tensor:
        return self.att(self.enc(torch.cat(parts, dim=1), adaptation))


class Heads(nn.Module):
    """The heads, which give each cell a logit and its distances to the box's four sides."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, maps = config.width, (config.template_size // config.stride) ** 2
        self.is_cosine, self.output_scale = config.correlation == "cosine", config.output_scale
        self.is_fear = config.architecture == "fear"
        if self.is_cosine:
            maps *= 2
        else:
            self.cls_encode, self.reg_encode = _encoder(width), _encoder(width)
        self.cls_dw, self.reg_dw = _Merge(maps, config), _Merge(maps, config)
        self.cls_tower = Tower(width, width, config.score_layers)
        self.bbox_tower = Tower(width, width, _BOX_LAYERS[config.architecture])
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
            for_scores = for_boxes = [maps, centred(maps), search]
        else:
            for_scores = self._matched(mixed_template, self.cls_encode(mixed_search), search)
            for_boxes = self._matched(mixed_template, self.reg_encode(mixed_search), search)
        scores = self.cls_tower(self.cls_dw(for_scores, adaptation), adaptation)
        boxes = self.bbox_tower(self.reg_dw(for_boxes, adaptation), adaptation)
        logits = self.output_scale * self.cls_pred(scores).float()
        return logits, torch.exp(self.adjust * self.bbox_pred(boxes).float() + self.bias)

    def _matched(self, template: Tensor, encoded: Tensor, search: Tensor) -> list[Tensor]:
        """Return a branch's correlation maps, and the features that go with them."""
        maps = correlate(template, encoded)
        return [encoded, maps] if self.is_fear else [maps, search]

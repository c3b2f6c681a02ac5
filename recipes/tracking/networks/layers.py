"""Fast mixed filtration, separable convolutions, and test-time adaptation of batch norm."""

from collections import OrderedDict
from typing import Any

import torch
from einops import einsum, rearrange
from torch import Tensor, nn
from torch.func import functional_call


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


def neck(inputs: int, outputs: int) -> nn.Sequential:
    layers = nn.Sequential(nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs))
    return nn.Sequential(OrderedDict(downsample=layers))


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
    """Each sample's mean and variance, weighted by `share` against the running ones."""
    # By hand, because `torch.var_mean` is ten times slower on a CPU.
    mean = x.mean((2, 3), dtype=norm.running_mean.dtype)
    variance = (x - mean[..., None, None]).square().sum((2, 3)) / (x.shape[2] * x.shape[3] - 1)
    return norm.running_mean.lerp(mean, share), norm.running_var.lerp(variance, share)


def adapted_norm(norm: Any, x: Tensor, share: float) -> Tensor:
    """The paper's dynamic test-time adaptation. The layer's running statistics do not change."""
    mean, variance = adapted_statistics(norm, x, share)
    if type(norm) is not nn.BatchNorm2d or not norm.affine:
        # The formula below is only the plain layer's, so call this one with each sample's values.
        buffers = [{"running_mean": mean[i], "running_var": variance[i]} for i in range(len(x))]
        return torch.cat([functional_call(norm, buffers[i], x[i : i + 1]) for i in range(len(x))])
    scale = norm.weight * torch.rsqrt(variance + norm.eps)
    return x * scale[..., None, None] + (norm.bias - mean * scale)[..., None, None]

"""The networks' layers: fast Fourier convolutions (Chi et al., 2020), and the 7×7 convolution."""

from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

Halves = tuple[Tensor, Tensor]
"""The local channels and the global ones."""


class FourierUnit(nn.Module):
    """A 1×1 convolution on the spectrum, which gives each pixel a view of the whole map."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels
        self.conv_layer = nn.Conv2d(2 * channels, 2 * channels, 1, bias=False)
        self.bn = nn.BatchNorm2d(2 * channels)

    def forward(self, maps: Tensor) -> Tensor:
        fft_dtype = torch.promote_types(maps.dtype, torch.float32)  # The FFT has no bf16.
        spectrum = torch.view_as_real(torch.fft.rfft2(maps.to(fft_dtype), norm="ortho"))
        spectrum = self.mix(rearrange(spectrum, "b c h w part -> b (c part) h w"))
        spectrum = rearrange(spectrum.to(fft_dtype), "b (c part) h w -> b c h w part", part=2)
        waves = torch.view_as_complex(spectrum.contiguous())
        return _irfft2(waves, maps.shape[-1]).to(maps.dtype)

    def mix(self, spectrum: Tensor) -> Tensor:
        return F.relu(self.bn(self.conv_layer(spectrum)))


def _irfft2(waves: Tensor, width: int) -> Tensor:
    """Compute `torch.fft.irfft2` as a CPU does, for a spectrum that need not be Hermitian.

    cuFFT's result is undefined unless the columns of frequency 0 and Nyquist are real.
    """
    rows = torch.fft.ifft(waves, dim=-2, norm="ortho")
    is_real = 2 * torch.arange(rows.shape[-1], device=rows.device) % width == 0
    rows = torch.complex(rows.real, rows.imag.masked_fill(is_real, 0))
    return torch.fft.irfft(rows, width, norm="ortho")


class SpectralTransform(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        inner = channels // 2
        self.conv1 = nn.Sequential(
            nn.Conv2d(channels, inner, 1, bias=False), nn.BatchNorm2d(inner), nn.ReLU()
        )
        self.fu = FourierUnit(inner)
        self.conv2 = nn.Conv2d(inner, channels, 1, bias=False)

    def forward(self, maps: Tensor) -> Tensor:
        maps = self.conv1(maps)
        return self.conv2(maps + self.fu(maps))


class FourierConv(nn.Module):
    """Four paths between the local and global halves, then batch norm and ReLU."""

    def __init__(self, local: int, spectral: int) -> None:
        super().__init__()
        self.ffc = nn.ModuleDict(
            {
                "convl2l": nn.Conv2d(local, local, 3, bias=False),
                "convl2g": nn.Conv2d(local, spectral, 3, bias=False),
                "convg2l": nn.Conv2d(spectral, local, 3, bias=False),
                "convg2g": SpectralTransform(spectral),
            }
        )
        self.bn_l = nn.BatchNorm2d(local)
        self.bn_g = nn.BatchNorm2d(spectral)

    def forward(self, halves: Halves) -> Halves:
        padded_local, padded_global = (F.pad(half, (1, 1, 1, 1), mode="reflect") for half in halves)
        local, spectral = _convolve_both(self.ffc["convl2l"], self.ffc["convl2g"], padded_local)
        local = local + self.ffc["convg2l"](padded_global)
        spectral = spectral + self.ffc["convg2g"](halves[1])
        return F.relu(self.bn_l(local)), F.relu(self.bn_g(spectral))


def _convolve_both(first: Any, second: Any, maps: Tensor) -> tuple[Tensor, ...]:
    """Return `first(maps), second(maps)`, from one convolution if both layers allow it."""
    can_merge = all(
        is_plain_conv(conv, padding=0) and conv.bias is None for conv in (first, second)
    )
    if not can_merge or first.kernel_size != second.kernel_size:
        return first(maps), second(maps)
    merged = F.conv2d(maps, torch.cat([first.weight, second.weight]))
    return merged.split([first.out_channels, second.out_channels], 1)


class FourierBlock(nn.Module):
    def __init__(self, local: int, spectral: int) -> None:
        super().__init__()
        self.ffc1 = FourierConv(local, spectral)
        self.ffc2 = FourierConv(local, spectral)

    def forward(self, halves: Halves) -> Halves:
        local, spectral = self.ffc2(self.ffc1(halves))
        return halves[0] + local, halves[1] + spectral


def conv7x7(inputs: int, outputs: int, bias: bool = True) -> nn.Conv2d:
    """Make the convolution that most of the networks begin and end with."""
    return nn.Conv2d(inputs, outputs, 7, padding=3, bias=bias, padding_mode="reflect")


def has_hooks(module: nn.Module) -> bool:
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


def is_plain_conv(layer: nn.Module, padding: int | None = None, mode: str = "zeros") -> bool:
    """Tell whether `layer` is torch's own dense convolution, whose weight may be used directly.

    With `padding`, it must also have that padding and a stride of 1.
    """
    return (
        type(layer) is nn.Conv2d
        and not has_hooks(layer)
        and "forward" not in layer.__dict__
        and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), mode)
        and (padding is None or (layer.stride, layer.padding) == ((1, 1), (padding, padding)))
    )

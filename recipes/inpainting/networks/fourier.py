"""Fast Fourier convolutions (Chi et al., 2020), as LaMa uses them."""

import math
from typing import cast

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

Halves = tuple[Tensor, Tensor]
"""The local channels and the global ones."""


def _waves(length: int, count: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and sines of the first `count` frequencies, `[position, frequency]`, orthonormal."""
    positions = torch.arange(length, device=like.device)
    size = positions[-1] + 1  # As a tensor, so that an exported graph keeps it free.
    turns = positions[:, None] * torch.arange(count, device=like.device) % size
    angles = turns.float() * (2 * math.pi / size.float())
    return angles.cos() * size.float().rsqrt(), angles.sin() * size.float().rsqrt()


def rfft2_by_products(maps: Tensor) -> tuple[Tensor, Tensor]:
    """The real and imaginary parts of `torch.fft.rfft2(maps, norm="ortho")`."""
    height, width = maps.shape[-2:]
    cos_w, sin_w = _waves(width, width // 2 + 1, maps)
    cos_h, sin_h = _waves(height, height, maps)
    real, imaginary = maps @ cos_w, -(maps @ sin_w)
    return cos_h @ real + sin_h @ imaginary, cos_h @ imaginary - sin_h @ real


def irfft2_by_products(real: Tensor, imaginary: Tensor, width: int) -> Tensor:
    """The inverse, to maps of this width."""
    height, count = real.shape[-2:]
    cos_w, sin_w = _waves(width, count, real)
    cos_h, sin_h = _waves(height, height, real)
    real, imaginary = cos_h @ real - sin_h @ imaginary, cos_h @ imaginary + sin_h @ real
    # Each frequency stands for its mirror image too, unless it is its own.
    frequencies = torch.arange(count, device=real.device)
    copies = 2 - ((frequencies == 0) | (2 * frequencies == width)).float()
    return (real * copies) @ cos_w.T - (imaginary * copies) @ sin_w.T


def fourier_matrices(side: int) -> tuple[Tensor, Tensor]:
    """The transform of a square map, and its inverse, as matrices. They grow as `side ** 4`."""
    count = side // 2 + 1
    pixels = torch.eye(side * side).view(-1, side, side)
    forward = torch.stack(rfft2_by_products(pixels), -1)
    real, imaginary = torch.eye(side * count * 2).view(-1, side, count, 2).unbind(-1)
    inverse = irfft2_by_products(real, imaginary, side)
    return forward.flatten(1).T.contiguous(), inverse.flatten(1).T.contiguous()


class FourierUnit(nn.Module):
    """A 1×1 convolution on the spectrum, which gives each pixel a view of the whole map."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv_layer = nn.Conv2d(2 * channels, 2 * channels, 1, bias=False)
        self.bn = nn.BatchNorm2d(2 * channels)
        self.by_products = False
        """Transform with matrix products and no complex numbers, as ONNX needs."""
        self.matrices: tuple[Tensor, Tensor] | None = None
        """From `fourier_matrices`, for the size of the maps in training."""

    def forward(self, maps: Tensor) -> Tensor:
        if self.matrices and self.training:
            return self._by_matrices(maps, *self.matrices)
        if self.by_products:
            spectrum = self._mix(torch.stack(rfft2_by_products(maps), 2).flatten(1, 2))
            return irfft2_by_products(spectrum[:, 0::2], spectrum[:, 1::2], maps.shape[-1])
        exact = torch.promote_types(maps.dtype, torch.float32)  # The FFT has no bf16.
        spectrum = torch.view_as_real(torch.fft.rfft2(maps.to(exact), norm="ortho"))
        spectrum = self._mix(rearrange(spectrum, "b c h w part -> b (c part) h w"))
        spectrum = rearrange(spectrum.to(exact), "b (c part) h w -> b c h w part", part=2)
        waves = torch.view_as_complex(spectrum.contiguous())
        return torch.fft.irfft2(waves, maps.shape[-2:], norm="ortho").to(maps.dtype)

    def _by_matrices(self, maps: Tensor, forward: Tensor, inverse: Tensor) -> Tensor:
        """Each transform as one product with a channels-last tensor, which tensor cores do."""
        height = maps.shape[2]
        spectrum = forward.expand(len(maps), -1, -1) @ rearrange(maps, "b c h w -> b (h w) c")
        # Reordering the kernel's channels saves reordering the spectrum's.
        spectrum = rearrange(spectrum, "b (h w part) c -> b (part c) h w", h=height, part=2)
        kernel = rearrange(self.conv_layer.weight, "o (c part) 1 1 -> o (part c) 1 1", part=2)
        spectrum = F.relu(self.bn(F.conv2d(spectrum, kernel)))
        spectrum = rearrange(spectrum, "b (c part) h w -> b (h w part) c", part=2)
        return rearrange(
            inverse.expand(len(maps), -1, -1) @ spectrum, "b (h w) c -> b c h w", h=height
        )

    def _mix(self, spectrum: Tensor) -> Tensor:
        return F.relu(self.bn(self.conv_layer(spectrum)))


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
        near, far = (F.pad(half, (1, 1, 1, 1), mode="reflect") for half in halves)
        # The two paths from the local half run as one convolution.
        kernels = [cast(Tensor, self.ffc[name].weight) for name in ("convl2l", "convl2g")]
        local, spectral = F.conv2d(near, torch.cat(kernels)).split([len(one) for one in kernels], 1)
        local = local + self.ffc["convg2l"](far)
        spectral = spectral + self.ffc["convg2g"](halves[1])
        return F.relu(self.bn_l(local)), F.relu(self.bn_g(spectral))


class FourierBlock(nn.Module):
    def __init__(self, local: int, spectral: int) -> None:
        super().__init__()
        self.ffc1 = FourierConv(local, spectral)
        self.ffc2 = FourierConv(local, spectral)

    def forward(self, halves: Halves) -> Halves:
        local, spectral = self.ffc2(self.ffc1(halves))
        return halves[0] + local, halves[1] + spectral

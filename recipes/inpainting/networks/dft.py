"""The Fourier unit with matrix products in place of the FFT, for tensor cores and for ONNX."""

import math
from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from recipes.inpainting.networks.layers import is_plain_conv


def _waves(length: int, count: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and sines of the first `count` frequencies, `[position, frequency]`, orthonormal."""
    positions = torch.arange(length, device=like.device)
    size = positions[-1] + 1  # As a tensor, so that an exported graph keeps it free.
    turns = positions[:, None] * torch.arange(count, device=like.device) % size
    size = size.to(like.dtype)
    angles = turns.to(like.dtype) * (2 * math.pi / size)
    return angles.cos() * size.rsqrt(), angles.sin() * size.rsqrt()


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
    # The half spectrum leaves out each frequency's conjugate, so all count twice but 0 and Nyquist.
    frequencies = torch.arange(count, device=real.device)
    copies = 2 - ((frequencies == 0) | (2 * frequencies == width)).float()
    return (real * copies) @ cos_w.T - (imaginary * copies) @ sin_w.T


def fourier_matrices(side: int, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    """The transform of a square map, and its inverse, as matrices. They grow as `side ** 4`."""
    count = side // 2 + 1
    pixels = torch.eye(side * side, dtype=dtype).view(-1, side, side)
    forward = torch.stack(rfft2_by_products(pixels), -1)
    real, imaginary = torch.eye(side * count * 2, dtype=dtype).view(-1, side, count, 2).unbind(-1)
    inverse = irfft2_by_products(real, imaginary, side)
    return forward.flatten(1).T.contiguous(), inverse.flatten(1).T.contiguous()


def forward_by_products(unit: Any, maps: Tensor) -> Tensor:
    """`FourierUnit.forward` without complex numbers, at any size."""
    spectrum = unit.mix(torch.stack(rfft2_by_products(maps), 2).flatten(1, 2))
    return irfft2_by_products(spectrum[:, 0::2], spectrum[:, 1::2], maps.shape[-1])


def forward_by_matrices(unit: Any, maps: Tensor) -> Tensor:
    """`FourierUnit.forward` in training, with each transform a product with `unit.matrices`."""
    (forward, inverse), (height, width) = unit.matrices, maps.shape[2:]
    fits = height == width and height * width == len(inverse)
    if not (fits and unit.training and is_plain_conv(unit.conv_layer, padding=0)):
        return type(unit).forward(unit, maps)
    spectrum = forward.expand(len(maps), -1, -1) @ rearrange(maps, "b c h w -> b (h w) c")
    # Reordering the kernel's channels saves reordering the spectrum's.
    spectrum = rearrange(spectrum, "b (h w part) c -> b (part c) h w", h=height, part=2)
    kernel = rearrange(unit.conv_layer.weight, "o (c part) 1 1 -> o (part c) 1 1", part=2)
    spectrum = F.relu(unit.bn(F.conv2d(spectrum, kernel, unit.conv_layer.bias)))
    spectrum = rearrange(spectrum, "b (c part) h w -> b (h w part) c", part=2)
    pixels = inverse.expand(len(maps), -1, -1) @ spectrum
    return rearrange(pixels, "b (h w) c -> b c h w", h=height)

"""Equivalent, faster implementations of some layers, which are attached from outside.

Each is attached only where it matches the layer's definition, so an edited network keeps
computing what its own code says.
"""

import copy
import math
from collections.abc import Callable
from functools import reduce
from types import MethodType
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrize import is_parametrized

from recipes.inpainting.networks.layers import FourierUnit, has_hooks, is_plain_conv

# A Fourier unit is compared with its replacement on random maps of this side.
_PROBE_SIDE = 6


def widen_convolutions(network: nn.Module, pad_ends: bool = False) -> None:
    """Reshape convolutions that have few channels on one side, on which GPU kernels are slow.

    These are the 7×7 ones and, with `pad_ends`, any that takes RGB or gives a single channel.
    """
    for conv in (module for module in network.modules() if isinstance(module, nn.Conv2d)):
        if conv.kernel_size == (7, 7) and is_plain_conv(conv, padding=3, mode="reflect"):
            _replace_forward(conv, _conv7x7_by_columns)
        elif pad_ends and (conv.in_channels == 3 or conv.out_channels == 1) and is_plain_conv(conv):
            _replace_forward(conv, _padded_conv)


def use_onednn(network: nn.Module) -> None:
    """Run 1×1 convolutions in oneDNN on x86. On one thread PyTorch picks a slower kernel."""
    if torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability():
        for conv in network.modules():
            if is_plain_conv(conv, padding=0) and conv.kernel_size == (1, 1):
                _replace_forward(conv, _onednn_conv)


def use_fourier_matrices(network: nn.Module, matrices: tuple[Tensor, ...]) -> None:
    """Train the Fourier units with these `fourier_matrices`, on maps of their size."""
    small = fourier_matrices(_PROBE_SIDE, torch.float64)

    def with_small_matrices(unit: Any, maps: Tensor) -> Tensor:
        unit.matrices = small
        return _forward_by_matrices(unit, maps)

    for unit in _matching_fourier_units(network, with_small_matrices):
        unit.matrices = matrices
        _replace_forward(unit, _forward_by_matrices)


def use_real_fourier_transforms(network: nn.Module) -> None:
    """Make the Fourier units work without complex numbers, which ONNX lacks."""
    for unit in _matching_fourier_units(network, _forward_by_products):
        _replace_forward(unit, _forward_by_products)


def _replace_forward(module: Any, forward: Callable) -> None:
    module.forward = MethodType(forward, module)


def _matching_fourier_units(network: nn.Module, forward: Callable) -> list[Any]:
    units = (module for module in network.modules() if type(module) is FourierUnit)
    return [unit for unit in units if _matches(unit, forward)]


@torch.enable_grad()
def _matches(unit: FourierUnit, forward: Callable) -> bool:
    """Tell whether `forward(unit, maps)` gives the unit's own output and parameter gradients.

    Both run on a float64 copy, which leaves the unit and the random generators as they were.
    """
    if any(has_hooks(layer) or is_parametrized(layer) for layer in unit.modules()):
        return False

    def outcome(function: Callable) -> object:
        output, parameters = function(probe, inputs), list(probe.parameters())
        loss = output.square().sum()
        return output, torch.autograd.grad(loss, parameters, materialize_grads=True)

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        try:
            probe = copy.deepcopy(unit).to("cpu", torch.float64).requires_grad_()
            for parameter in probe.parameters():  # A layer that starts at zero would not show.
                parameter.data += 0.1 * torch.randn(parameter.shape)
            inputs = 3 * torch.randn(
                2, unit.channels, _PROBE_SIDE, _PROBE_SIDE, dtype=torch.float64
            )
            expected = outcome(nn.Module.__call__)
            torch.testing.assert_close(outcome(forward), expected, rtol=1e-6, atol=1e-6)
        except Exception:  # Besides a mismatch, an edited layer can make `forward` raise.
            return False
    return True


def _pad_to_eight(tensor: Tensor, *dims: int) -> Tensor:
    """Pad these dimensions with zeros to multiples of 8, which tensor cores need."""
    for dim in dims:
        tensor = F.pad(tensor, [0, 0] * (3 - dim) + [0, -tensor.shape[dim] % 8])
    return tensor


def _padded_conv(conv: Any, maps: Tensor) -> Tensor:
    kernel = _pad_to_eight(conv.weight, 0, 1)
    output = F.conv2d(_pad_to_eight(maps, 1), kernel, None, conv.stride, conv.padding)
    output = output[:, : conv.out_channels]
    return output if conv.bias is None else output + conv.bias.to(output.dtype)[:, None, None]


def _onednn_conv(conv: Any, maps: Tensor) -> Tensor:
    return torch.mkldnn_convolution(maps, conv.weight, conv.bias, (0, 0), (1, 1), (1, 1), 1)


def _conv7x7_by_columns(conv: Any, maps: Tensor) -> Tensor:
    """Run it as a 7×1 convolution, with the kernel's columns moved into the fewer channels."""
    width, padded = maps.shape[-1], F.pad(maps, (3, 3, 3, 3), mode="reflect")
    if conv.in_channels < conv.out_channels:
        shifted = torch.cat([padded[..., x : x + width] for x in range(7)], 1)
        kernel = rearrange(conv.weight, "o i y x -> o (x i) y 1")
        return F.conv2d(_pad_to_eight(shifted, 1), _pad_to_eight(kernel, 1), conv.bias)
    kernel = _pad_to_eight(rearrange(conv.weight, "o i y x -> (x o) i y 1"), 0)
    columns = F.conv2d(padded, kernel).split(conv.out_channels, 1)
    output = reduce(torch.add, (columns[x][..., x : x + width] for x in range(7)))
    return output if conv.bias is None else output + conv.bias[:, None, None]


def _waves(length: int, count: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Return orthonormal cosines and sines of `count` frequencies, as `[position, frequency]`."""
    positions = torch.arange(length, device=like.device)
    size = positions[-1] + 1  # An exported graph keeps a tensor's value free.
    turns = positions[:, None] * torch.arange(count, device=like.device) % size
    size = size.to(like.dtype)
    angles = turns.to(like.dtype) * (2 * math.pi / size)
    return angles.cos() * size.rsqrt(), angles.sin() * size.rsqrt()


def _rfft2_by_products(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Return the real and imaginary parts of `torch.fft.rfft2(maps, norm="ortho")`."""
    height, width = maps.shape[-2:]
    cos_w, sin_w = _waves(width, width // 2 + 1, maps)
    cos_h, sin_h = _waves(height, height, maps)
    real, imaginary = maps @ cos_w, -(maps @ sin_w)
    return cos_h @ real + sin_h @ imaginary, cos_h @ imaginary - sin_h @ real


def _irfft2_by_products(real: Tensor, imaginary: Tensor, width: int) -> Tensor:
    """Invert `_rfft2_by_products`, to maps of this width."""
    height, count = real.shape[-2:]
    cos_w, sin_w = _waves(width, count, real)
    cos_h, sin_h = _waves(height, height, real)
    real, imaginary = cos_h @ real - sin_h @ imaginary, cos_h @ imaginary + sin_h @ real
    # The half spectrum leaves out each frequency's conjugate, so all count twice but 0 and Nyquist.
    frequencies = torch.arange(count, device=real.device)
    copies = 2 - ((frequencies == 0) | (2 * frequencies == width)).float()
    return (real * copies) @ cos_w.T - (imaginary * copies) @ sin_w.T


def fourier_matrices(side: int, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    """Return the transform of a square map and its inverse, as matrices of about `side ** 4`."""
    count = side // 2 + 1
    pixels = torch.eye(side * side, dtype=dtype).view(-1, side, side)
    forward = torch.stack(_rfft2_by_products(pixels), -1)
    real, imaginary = torch.eye(side * count * 2, dtype=dtype).view(-1, side, count, 2).unbind(-1)
    inverse = _irfft2_by_products(real, imaginary, side)
    return forward.flatten(1).T.contiguous(), inverse.flatten(1).T.contiguous()


def _forward_by_products(unit: Any, maps: Tensor) -> Tensor:
    """Compute `FourierUnit.forward` without complex numbers, at any size."""
    spectrum = unit.mix(torch.stack(_rfft2_by_products(maps), 2).flatten(1, 2))
    return _irfft2_by_products(spectrum[:, 0::2], spectrum[:, 1::2], maps.shape[-1])


def _forward_by_matrices(unit: Any, maps: Tensor) -> Tensor:
    """Compute `FourierUnit.forward` in training, with `unit.matrices` as the transforms."""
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

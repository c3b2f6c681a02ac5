"""Faster ways to compute what the plain networks define, attached to them from outside.

Each is attached only where it is shown to match the definition, so an edited network keeps
computing what its own code says.
"""

import copy
from collections.abc import Callable
from functools import reduce
from types import MethodType
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrize import is_parametrized

from recipes.inpainting.networks import dft
from recipes.inpainting.networks.discriminator import NEGATIVE_SLOPE, logits_and_gradient
from recipes.inpainting.networks.fourier import FourierUnit
from recipes.inpainting.networks.layers import has_hooks, is_plain_conv
from toolkit import logger

# The side of the random maps on which a Fourier unit's two forms are compared.
_PROBE_SIDE = 6


def widen_convolutions(network: nn.Module, pad_ends: bool = False) -> None:
    """Reshape convolutions that have few channels on one side, on which GPU kernels are slow.

    That is the 7×7 ones and, with `pad_ends`, any that takes RGB or gives a single channel.
    """
    for conv in (module for module in network.modules() if isinstance(module, nn.Conv2d)):
        if conv.kernel_size == (7, 7) and is_plain_conv(conv, padding=3, mode="reflect"):
            _replace_forward(conv, _conv7x7_by_columns)
        elif pad_ends and (conv.in_channels == 3 or conv.out_channels == 1) and is_plain_conv(conv):
            _replace_forward(conv, _padded_conv)


def use_fourier_matrices(network: nn.Module, matrices: tuple[Tensor, ...]) -> None:
    """Train the Fourier units with these `dft.fourier_matrices`, on maps of their size."""
    small = dft.fourier_matrices(_PROBE_SIDE, torch.float64)

    def with_small_matrices(unit: Any, maps: Tensor) -> Tensor:
        unit.matrices = small
        return dft.forward_by_matrices(unit, maps)

    for unit in _matching_fourier_units(network, with_small_matrices):
        unit.matrices = matrices
        _replace_forward(unit, dft.forward_by_matrices)


def use_real_fourier_transforms(network: nn.Module) -> None:
    """Rid the Fourier units of complex numbers, which ONNX lacks."""
    for unit in _matching_fourier_units(network, dft.forward_by_products):
        _replace_forward(unit, dft.forward_by_products)


def use_explicit_r1_gradient(discriminator: Any) -> bool:
    """Attach `explicit_gradient`, if it gives what autograd does. Returns whether it did."""
    matches = _matches(discriminator, logits_and_gradient, _explicit_gradient, (2, 3, 33, 40))
    if matches:
        discriminator.explicit_gradient = MethodType(_explicit_gradient, discriminator)
    else:
        logger.info("the discriminator has been edited, so autograd computes R1's gradient")
    return matches


def _replace_forward(module: Any, forward: Callable) -> None:
    module.forward = MethodType(forward, module)


def _matching_fourier_units(network: nn.Module, fast: Callable) -> list[Any]:
    units = (module for module in network.modules() if type(module) is FourierUnit)
    sides = _PROBE_SIDE, _PROBE_SIDE
    return [
        unit
        for unit in units
        if _matches(unit, nn.Module.__call__, fast, (2, unit.channels, *sides))
    ]


@torch.enable_grad()
def _matches(module: nn.Module, plain: Callable, fast: Callable, shape: tuple[int, ...]) -> bool:
    """Whether two functions of `(module, inputs)` agree, in values and in parameter gradients.

    They run on a float64 copy, which leaves the module and the random generators as they were.
    """
    if any(has_hooks(layer) or is_parametrized(layer) for layer in module.modules()):
        return False

    def outcome(function: Callable) -> object:
        outputs = function(probe, inputs)
        loss = torch.stack([output.square().sum() for output in outputs]).sum()
        return outputs, torch.autograd.grad(loss, list(probe.parameters()), materialize_grads=True)

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        try:
            probe = copy.deepcopy(module).to("cpu", torch.float64).requires_grad_()
            for parameter in probe.parameters():  # Or a layer that starts at zero would not show.
                parameter.data += 0.1 * torch.randn(parameter.shape)
            inputs = 3 * torch.randn(shape, dtype=torch.float64)
            torch.testing.assert_close(outcome(fast), outcome(plain), rtol=1e-6, atol=1e-6)
        except Exception:  # Beside a mismatch, an unknown layer can make the fast form raise.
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


def _conv7x7_by_columns(conv: Any, maps: Tensor) -> Tensor:
    """As a 7×1 convolution, with the kernel's columns moved into the narrower side's channels."""
    width, padded = maps.shape[-1], F.pad(maps, (3, 3, 3, 3), mode="reflect")
    if conv.in_channels < conv.out_channels:
        shifted = torch.cat([padded[..., x : x + width] for x in range(7)], 1)
        kernel = rearrange(conv.weight, "o i y x -> o (x i) y 1")
        return F.conv2d(_pad_to_eight(shifted, 1), _pad_to_eight(kernel, 1), conv.bias)
    kernel = _pad_to_eight(rearrange(conv.weight, "o i y x -> (x o) i y 1"), 0)
    columns = F.conv2d(padded, kernel).split(conv.out_channels, 1)
    output = reduce(torch.add, (columns[x][..., x : x + width] for x in range(7)))
    return output if conv.bias is None else output + conv.bias[:, None, None]


def _explicit_gradient(discriminator: Any, image: Tensor) -> tuple[Tensor, Tensor]:
    """`logits_and_gradient` for one process, with the backward pass written as forward operations.

    Autograd gives the same values, but its double backward neither compiles nor has fast kernels.
    """
    if any(has_hooks(module) for module in discriminator.modules()):  # Registered since the check.
        return logits_and_gradient(discriminator, image)
    first, blocks, last = discriminator.conv1[0], discriminator.blocks(), discriminator.conv6
    features, norm_inputs = [F.leaky_relu(first(image), NEGATIVE_SLOPE)], []
    for conv, norm in blocks:
        norm_inputs.append(conv(features[-1]))
        features.append(F.leaky_relu(norm(norm_inputs[-1]), NEGATIVE_SLOPE))
    logits = last(features[-1]).to(image.dtype)

    gradient = _conv_backward(torch.ones_like(logits), last, features[-1])
    for index, (conv, norm) in reversed(list(enumerate(blocks))):
        gradient = torch.where(features[index + 1] > 0, gradient, gradient * NEGATIVE_SLOPE)
        gradient = _batch_norm_backward(gradient, norm, norm_inputs[index])
        gradient = _conv_backward(gradient, conv, features[index])
    gradient = torch.where(features[0] > 0, gradient, gradient * NEGATIVE_SLOPE)
    return logits, _conv_backward(gradient, first, image)


def _conv_backward(gradient: Tensor, conv: Any, inputs: Tensor) -> Tensor:
    """From the gradient at a convolution's output to the gradient at its `inputs`."""
    leftover = [side % conv.stride[0] for side in inputs.shape[2:]]
    gradient, kernel = _pad_to_eight(gradient, 1), _pad_to_eight(conv.weight, 0, 1)
    gradient = F.conv_transpose2d(gradient, kernel, None, conv.stride, conv.padding, leftover)
    return gradient[:, : conv.in_channels]


def _batch_norm_backward(gradient: Tensor, norm: nn.BatchNorm2d, inputs: Tensor) -> Tensor:
    """The same for a batch norm in training, whose mean and variance depend on `inputs` too."""
    axes, inputs = (0, 2, 3), inputs.to(norm.weight.dtype)
    variance, mean = torch.var_mean(inputs, axes, correction=0, keepdim=True)
    scale = torch.rsqrt(variance + norm.eps)
    normalized = (inputs - mean) * scale
    centred = gradient - gradient.mean(axes, keepdim=True)
    centred = centred - normalized * (gradient * normalized).mean(axes, keepdim=True)
    return centred * scale * norm.weight[:, None, None]

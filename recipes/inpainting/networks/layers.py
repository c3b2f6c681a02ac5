"""Layers and checks that several networks share."""

from torch import nn


def conv7x7(inputs: int, outputs: int, bias: bool = True) -> nn.Conv2d:
    """The first or last layer of most of the networks."""
    return nn.Conv2d(inputs, outputs, 7, padding=3, bias=bias, padding_mode="reflect")


def has_hooks(module: nn.Module) -> bool:
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


def is_plain_conv(layer: nn.Module, padding: int | None = None, mode: str = "zeros") -> bool:
    """Whether `layer` is torch's own dense convolution, so that its weight may be used directly.

    With `padding`, it must also have that padding and a stride of 1.
    """
    return (
        type(layer) is nn.Conv2d
        and not has_hooks(layer)
        and "forward" not in layer.__dict__
        and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), mode)
        and (padding is None or (layer.stride, layer.padding) == ((1, 1), (padding, padding)))
    )

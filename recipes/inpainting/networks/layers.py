from torch import nn


def mirrored_conv(
    inputs: int, outputs: int, kernel: int, stride: int = 1, bias: bool = True
) -> nn.Conv2d:
    """A convolution that pads by reflection."""
    return nn.Conv2d(
        inputs, outputs, kernel, stride, kernel // 2, bias=bias, padding_mode="reflect"
    )

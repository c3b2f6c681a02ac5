"""The layer at either end of most of the networks."""

from functools import reduce

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F


class ThinConv(nn.Conv2d):
    """A 7×7 convolution, padded by reflection, with only a few channels on one side.

    Kernels are slow on those. `widened` computes the same thing as a 7×1 convolution, with the
    kernel's columns moved into the thin side's channels.
    """

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__(inputs, outputs, 7, padding=3, bias=bias, padding_mode="reflect")
        self.widened = False

    def forward(self, input: Tensor) -> Tensor:
        if not self.widened:
            return super().forward(input)
        width, padded = input.shape[-1], F.pad(input, (3, 3, 3, 3), mode="reflect")
        if self.in_channels < self.out_channels:
            shifted = torch.cat([padded[..., x : x + width] for x in range(7)], 1)
            kernel = rearrange(self.weight, "o i y x -> o (x i) y 1")
            return F.conv2d(in_eights(shifted, 1), in_eights(kernel, 1), self.bias)
        columns = F.conv2d(padded, in_eights(rearrange(self.weight, "o i y x -> (x o) i y 1"), 0))
        parts = columns.split(self.out_channels, 1)
        total = reduce(torch.add, (parts[x][..., x : x + width] for x in range(7)))
        return total if self.bias is None else total + self.bias[:, None, None]


def in_eights(tensor: Tensor, dim: int) -> Tensor:
    """Pad channels with zeros to what tensor cores want."""
    return F.pad(tensor, [0, 0] * (3 - dim) + [0, -tensor.shape[dim] % 8])

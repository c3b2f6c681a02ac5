"""The patch discriminator."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recipes.inpainting.networks.layers import in_eights
from recipes.inpainting.networks.shapes import DiscriminatorShape

_LEAK = 0.2


class Discriminator(nn.Module):
    def __init__(self, shape: DiscriminatorShape) -> None:
        super().__init__()
        width = shape.width

        def conv(inputs: int, outputs: int, stride: int) -> nn.Conv2d:
            return nn.Conv2d(inputs, outputs, 4, stride, padding=2)

        self.conv1 = nn.ModuleList([conv(3, width, 2)])
        self.conv2, self.bn2 = conv(width, 2 * width, 2), nn.BatchNorm2d(2 * width)
        self.conv3, self.bn3 = conv(2 * width, 4 * width, 2), nn.BatchNorm2d(4 * width)
        self.conv4, self.bn4 = conv(4 * width, 8 * width, 2), nn.BatchNorm2d(8 * width)
        self.conv5, self.bn5 = conv(8 * width, 8 * width, 1), nn.BatchNorm2d(8 * width)
        self.conv6 = conv(8 * width, 1, 1)
        self.widened = False
        """Pad the thin first and last convolutions with zeros, to what tensor cores want."""

    def forward(self, image: Tensor) -> tuple[Tensor, list[Tensor]]:
        """A logit for each patch, and the five feature maps behind it."""
        logits, features, _ = self._run(image)
        return logits, features

    def logits_and_slope(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and their sum's gradient at the image, under one process's batch statistics.

        The backward pass is written out as a forward one. Autograd's gives the same values, but
        its derivative neither compiles nor has fast kernels.
        """
        logits, features, sums = self._run(image)
        slope = _through_conv(torch.ones_like(logits), self.conv6, features[-1])
        for number, (conv, norm) in reversed(list(enumerate(self._middle()))):
            slope = torch.where(features[number + 1] > 0, slope, slope * _LEAK)
            slope = _through_conv(_through_norm(slope, norm, sums[number]), conv, features[number])
        slope = torch.where(features[0] > 0, slope, slope * _LEAK)
        return logits, _through_conv(slope, self.conv1[0], image)

    def _middle(self) -> list[tuple[nn.Conv2d, nn.BatchNorm2d]]:
        convs = (self.conv2, self.conv3, self.conv4, self.conv5)
        return list(zip(convs, (self.bn2, self.bn3, self.bn4, self.bn5), strict=True))

    def _run(self, image: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        features, sums = [F.leaky_relu(self._thin(self.conv1[0], image), _LEAK)], []
        for conv, norm in self._middle():
            sums.append(conv(features[-1]))
            features.append(F.leaky_relu(norm(sums[-1]), _LEAK))
        return self._thin(self.conv6, features[-1]).to(image.dtype), features, sums

    def _thin(self, conv: Any, maps: Tensor) -> Tensor:
        if not self.widened:
            return conv(maps)
        sums = F.conv2d(in_eights(maps, 1), _wide(conv.weight), None, conv.stride, conv.padding)
        return sums[:, : conv.out_channels] + conv.bias.to(sums.dtype)[:, None, None]


def _wide(kernel: Tensor) -> Tensor:
    return in_eights(in_eights(kernel, 0), 1)


def _through_conv(slope: Tensor, conv: Any, given: Tensor) -> Tensor:
    """From a gradient at the convolution's output to the one at its input, `given`."""
    leftover = [side % conv.stride[0] for side in given.shape[2:]]
    spread = F.conv_transpose2d(
        in_eights(slope, 1), _wide(conv.weight), None, conv.stride, conv.padding, leftover
    )
    return spread[:, : conv.in_channels]


def _through_norm(slope: Tensor, norm: nn.BatchNorm2d, given: Tensor) -> Tensor:
    """Likewise through a batch norm, whose mean and variance depend on its input too."""
    axes, given = (0, 2, 3), given.to(norm.weight.dtype)
    variance, mean = torch.var_mean(given, axes, correction=0, keepdim=True)
    scale = torch.rsqrt(variance + norm.eps)
    unit = (given - mean) * scale
    centred = (
        slope - slope.mean(axes, keepdim=True) - unit * (slope * unit).mean(axes, keepdim=True)
    )
    return centred * scale * norm.weight[:, None, None]

"""LaMa's generator (Suvorov et al., 2022), with the entry points that ZITS adds to it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recipes.inpainting.networks.fourier import FourierBlock
from recipes.inpainting.networks.layers import ThinConv
from recipes.inpainting.networks.shapes import GeneratorShape


def smooth_fill(image: Tensor, mask: Tensor) -> Tensor:
    """Let the known colours diffuse into the hole, from coarse to fine. Nothing in it is read."""
    pyramid = [torch.cat([image * (1 - mask), 1 - mask], 1)]
    for _ in range(6):
        pyramid.append(F.avg_pool2d(pyramid[-1], 2, ceil_mode=True))
    pyramid.append(pyramid[-1].mean((2, 3), keepdim=True))
    filled = torch.zeros_like(pyramid[-1][:, :3])
    for level in reversed(pyramid):
        sums, known = level[:, :3], level[:, 3:]
        means = sums / known.clamp(min=1e-6)
        trust = 1 if level is pyramid[-1] else (2 * known).clamp(max=1)
        filled = F.interpolate(filled, level.shape[-2:], mode="bilinear")
        filled = filled + trust * (means - filled)
        for _ in range(2):
            filled = F.avg_pool2d(filled, 3, 1, 1, count_include_pad=False)
            filled = filled + trust * (means - filled)
    return filled


class Generator(nn.Module):
    def __init__(self, shape: GeneratorShape) -> None:
        super().__init__()
        self.shape = shape
        width, is_zits = shape.width, shape.layout == "zits"

        def down(channels: int) -> nn.Conv2d:
            if is_zits:
                return nn.Conv2d(channels, 2 * channels, 3, 2, 1)
            return nn.Conv2d(channels, 2 * channels, 3, 2, 1, bias=False, padding_mode="reflect")

        def up(channels: int) -> nn.ConvTranspose2d:
            return nn.ConvTranspose2d(channels, channels // 2, 3, 2, 1, output_padding=1)

        self.conv1, self.bn1 = ThinConv(4, width, bias=is_zits), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = down(width), nn.BatchNorm2d(2 * width)
        self.conv3, self.bn3 = down(2 * width), nn.BatchNorm2d(4 * width)
        self.conv4, self.bn4 = down(4 * width), nn.BatchNorm2d(8 * width)
        self.halves = [2 * width, 6 * width]
        self.middle = nn.Sequential(*(FourierBlock(*self.halves) for _ in range(shape.blocks)))
        self.convt1, self.bnt1 = up(8 * width), nn.BatchNorm2d(4 * width)
        self.convt2, self.bnt2 = up(4 * width), nn.BatchNorm2d(2 * width)
        self.convt3, self.bnt3 = up(2 * width), nn.BatchNorm2d(width)
        self.convt4 = ThinConv(width, 3)
        if shape.prefill:
            for parameter in self.convt4.parameters():
                nn.init.zeros_(parameter)

    def forward(self, image: Tensor, mask: Tensor, guidance: Sequence[Tensor] = ()) -> Tensor:
        """Predict the whole image, in [0, 1], from its known pixels. Sides must divide by 8.

        `guidance` is the structure encoder's output: the hole's embedding, then four feature maps.
        """

        def guided(maps: Tensor, index: int) -> Tensor:
            return maps + guidance[index] if guidance else maps

        start = image * (1 - mask)
        if self.shape.prefill:
            with torch.autocast(image.device.type, enabled=False):
                start = smooth_fill(image, mask)
        x = F.relu(self.bn1(guided(self.conv1(torch.cat([start, mask], 1)), 0)))
        x = F.relu(self.bn2(self.conv2(guided(x, 1))))
        x = F.relu(self.bn3(self.conv3(guided(x, 2))))
        x = F.relu(self.bn4(self.conv4(guided(x, 3))))
        x = torch.cat(self.middle(guided(x, 4).split(self.halves, 1)), 1)
        x = F.relu(self.bnt1(self.convt1(x)))
        x = F.relu(self.bnt2(self.convt2(x)))
        x = F.relu(self.bnt3(self.convt3(x)))
        logits = self.convt4(x).to(image.dtype)
        if self.shape.prefill:
            return torch.sigmoid(logits + torch.logit(start, eps=2e-3))
        return (
            (torch.tanh(logits) + 1) / 2 if self.shape.layout == "zits" else torch.sigmoid(logits)
        )

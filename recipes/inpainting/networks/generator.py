"""LaMa's generator (Suvorov et al., 2022), with the entry points that ZITS adds to it."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recipes.inpainting.networks.fills import three_fills
from recipes.inpainting.networks.layers import FourierBlock, Halves, conv7x7
from recipes.inpainting.networks.shapes import GeneratorShape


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

        self.conv1, self.bn1 = conv7x7(4, width, bias=is_zits), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = down(width), nn.BatchNorm2d(2 * width)
        self.conv3, self.bn3 = down(2 * width), nn.BatchNorm2d(4 * width)
        self.conv4, self.bn4 = down(4 * width), nn.BatchNorm2d(8 * width)
        self.halves = [2 * width, 6 * width]
        self.middle = nn.Sequential(*(FourierBlock(*self.halves) for _ in range(shape.blocks)))
        self.convt1, self.bnt1 = up(8 * width), nn.BatchNorm2d(4 * width)
        self.convt2, self.bnt2 = up(4 * width), nn.BatchNorm2d(2 * width)
        self.convt3, self.bnt3 = up(2 * width), nn.BatchNorm2d(width)
        self.convt4 = conv7x7(width, 3)

    def forward(self, image: Tensor, mask: Tensor, guidance: Sequence[Tensor] = ()) -> Tensor:
        """Predict the whole image, in [0, 1], from its known pixels. Sides must divide by 8.

        `guidance` is the structure encoder's output: the hole's embedding, then four feature maps.
        """
        if self.shape.blend:
            with torch.autocast(image.device.type, enabled=False):
                fills = three_fills(image, mask)
        start = fills[:, 0] if self.shape.blend else image * (1 - mask)
        logits = self.decode(self.middle(self.encode(start, mask, guidance))).to(image.dtype)
        if self.shape.blend:
            return (fills * logits.softmax(1)[:, :, None]).sum(1)
        # ZITS's (tanh + 1) / 2 is a sigmoid that is twice as steep.
        return torch.sigmoid(2 * logits if self.shape.layout == "zits" else logits)

    def encode(self, start: Tensor, mask: Tensor, guidance: Sequence[Tensor]) -> Halves:
        def guided(maps: Tensor, index: int) -> Tensor:
            return maps + guidance[index] if guidance else maps

        x = F.relu(self.bn1(guided(self.conv1(torch.cat([start, mask], 1)), 0)))
        x = F.relu_(self.bn2(self.conv2(guided(x, 1))))
        x = F.relu_(self.bn3(self.conv3(guided(x, 2))))
        x = F.relu(self.bn4(self.conv4(guided(x, 3))))
        local, spectral = guided(x, 4).split(self.halves, 1)
        # With copies, the first block gets the others' strides and shares their compiled code.
        return local.clone(), spectral.clone()

    def decode(self, halves: Halves) -> Tensor:
        x = F.relu_(self.bnt1(self.convt1(torch.cat(halves, 1))))
        x = F.relu_(self.bnt2(self.convt2(x)))
        x = F.relu_(self.bnt3(self.convt3(x)))
        return self.convt4(x)


class GuidedGenerator(nn.Module):
    """A generator and, for ZITS, its structure encoder, which are trained as one network."""

    def __init__(self, generator: nn.Module, encoder: nn.Module | None) -> None:
        super().__init__()
        self.generator, self.encoder = generator, encoder

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        """Predict from `image` and `mask`, and for ZITS `structure`, `distance` and `direction`."""
        image, mask = batch["image"], batch["mask"]
        if self.encoder is None:
            return self.generator(image, mask)
        guidance = self.encoder(batch["structure"], mask, batch["distance"], batch["direction"])
        return self.generator(image, mask, guidance)

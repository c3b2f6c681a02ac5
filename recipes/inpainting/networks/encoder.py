"""ZITS's structure encoder (Dong et al., 2022), which gives LaMa edges, lines and hole shape."""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from recipes.inpainting.networks.layers import conv7x7
from recipes.inpainting.networks.shapes import EncoderShape


def sinusoid_table(rows: int, channels: int) -> Tensor:
    half = (channels + 1) // 2
    exponents = torch.arange(half, dtype=torch.float64) / half
    angles = torch.arange(rows)[:, None] / 10000**exponents
    return torch.cat([angles.sin(), angles.cos()], 1)[:, :channels].float().contiguous()


class Gated(nn.Module):
    """A convolution with twice the wanted channels, whose second half gates the first."""

    def __init__(self, conv: nn.Module) -> None:
        super().__init__()
        self.gate_conv = conv

    def forward(self, maps: Tensor) -> Tensor:
        values, gates = self.gate_conv(maps).chunk(2, 1)
        return values * torch.sigmoid(gates)


class DilatedBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Sequential(
            nn.ReflectionPad2d(2), nn.Conv2d(channels, channels, 3, dilation=2)
        )
        self.bn1 = nn.BatchNorm2d(channels)
        self.conv2 = nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(channels, channels, 3))
        self.bn2 = nn.BatchNorm2d(channels)

    def forward(self, maps: Tensor) -> Tensor:
        return maps + self.bn2(self.conv2(F.relu(self.bn1(self.conv1(maps)))))


class StructureEncoder(nn.Module):
    """The encoder. Its outputs' weights start at `gate`. At 0 (ReZero), ZITS is its LaMa."""

    def __init__(self, shape: EncoderShape, width: int, gate: float = 0) -> None:
        super().__init__()
        self.shape = shape

        def up(channels: int) -> Gated:
            return Gated(nn.ConvTranspose2d(channels, channels, 4, 2, 1))

        self.conv1, self.bn1 = Gated(conv7x7(3, 2 * width)), nn.BatchNorm2d(width)
        self.conv2 = Gated(nn.Conv2d(width, 4 * width, 4, 2, 1))
        self.bn2 = nn.BatchNorm2d(2 * width)
        self.conv3, self.bn3 = nn.Conv2d(2 * width, 4 * width, 4, 2, 1), nn.BatchNorm2d(4 * width)
        self.conv4, self.bn4 = nn.Conv2d(4 * width, 8 * width, 4, 2, 1), nn.BatchNorm2d(8 * width)
        self.middle = nn.Sequential(*(DilatedBlock(8 * width) for _ in range(shape.blocks)))
        self.convt1, self.bnt1 = up(8 * width), nn.BatchNorm2d(4 * width)
        self.convt2, self.bnt2 = up(4 * width), nn.BatchNorm2d(2 * width)
        self.convt3, self.bnt3 = up(2 * width), nn.BatchNorm2d(width)
        self.alpha1, self.alpha2, self.alpha3, self.alpha4 = (_scalar(gate) for _ in range(4))
        if shape.distances:
            self.rel_pos_emb = nn.Embedding.from_pretrained(sinusoid_table(shape.distances, width))
            self.direct_emb = nn.Embedding(4, width)
            self.alpha5, self.alpha6 = (_scalar(0) if shape.rezero else 1.0 for _ in range(2))

    def forward(
        self, structure: Tensor, mask: Tensor, distance: Tensor, direction: Tensor
    ) -> list[Tensor]:
        """Return the guidance: the hole's embedding, then features from fine to coarse."""
        x = F.relu(self.bn1(self.conv1(torch.cat([structure, mask], 1))))
        x = F.relu(self.bn2(self.conv2(x)))
        x = F.relu(self.bn3(self.conv3(x)))
        eighth = self.middle(F.relu(self.bn4(self.conv4(x))))
        quarter = F.relu(self.bnt1(self.convt1(eighth)))
        half = F.relu(self.bnt2(self.convt2(quarter)))
        full = F.relu(self.bnt3(self.convt3(half)))
        return [
            self.embed_hole(distance, direction).to(full.dtype),
            self.alpha4 * full,
            self.alpha3 * half,
            self.alpha2 * quarter,
            self.alpha1 * eighth,
        ]

    def embed_hole(self, distance: Tensor, direction: Tensor) -> Tensor:
        """Embed `[batch, 1, h, w]` distances and `[batch, 4, h, w]` direction flags."""
        if not self.shape.distances:
            return direction.new_zeros(())
        by_distance = self.rel_pos_emb(distance[:, 0].long())
        by_direction = rearrange(direction, "b flag h w -> b h w flag") @ self.direct_emb.weight
        embedding = self.alpha5 * by_distance + self.alpha6 * by_direction
        return rearrange(embedding, "b h w c -> b c h w")


def _scalar(value: float) -> nn.Parameter:
    return nn.Parameter(torch.tensor(float(value)))

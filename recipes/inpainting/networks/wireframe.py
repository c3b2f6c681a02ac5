"""LSM-HAWP (Cao and Fu, 2021, after Xue et al., 2020), the line detector that ZITS trained with."""

import math

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

INPUT_SIZE = 512
_MEAN, _STD = (109.730, 103.832, 98.681), (22.275, 22.124, 23.229)
_HEAD_CHANNELS = (3, 1, 1, 2, 2)
_PAIRS_AT_ONCE = 2048


class PreActivatedBottleneck(nn.Module):
    def __init__(self, inputs: int = 256, inner: int = 128) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), nn.Conv2d(inputs, inner, 1)
        self.bn2, self.conv2 = nn.BatchNorm2d(inner), nn.Conv2d(inner, inner, 3, padding=1)
        self.bn3, self.conv3 = nn.BatchNorm2d(inner), nn.Conv2d(inner, 2 * inner, 1)
        self.downsample = nn.Sequential()
        if inputs != 2 * inner:
            self.downsample.append(nn.Conv2d(inputs, 2 * inner, 1))

    def forward(self, maps: Tensor) -> Tensor:
        x = self.conv1(F.relu(self.bn1(maps)))
        x = self.conv2(F.relu(self.bn2(x)))
        return self.conv3(F.relu(self.bn3(x))) + self.downsample(maps)


def _residual(inputs: int = 256, inner: int = 128) -> nn.Sequential:
    return nn.Sequential(PreActivatedBottleneck(inputs, inner))


class Hourglass(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hg = nn.ModuleList(nn.ModuleList(_residual() for _ in range(n)) for n in (4, 3, 3, 3))

    def forward(self, maps: Tensor, level: int = 3) -> Tensor:
        skip, down, up, *bottom = self.hg[level].children()
        x = down(F.max_pool2d(maps, 2))
        x = self.forward(x, level - 1) if level else bottom[0](x)
        return skip(maps) + F.interpolate(up(x), scale_factor=2)


class Heads(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Conv2d(256, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, channels, 1))
            for channels in _HEAD_CHANNELS
        )

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([head(features) for head in self.heads], 1)


class StackedHourglasses(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3 = _residual(64, 64), _residual(128), _residual()
        self.hg = nn.ModuleList(Hourglass() for _ in range(2))
        self.res = nn.ModuleList(_residual() for _ in range(2))
        self.fc = nn.ModuleList(
            nn.Sequential(nn.Conv2d(256, 256, 1), nn.BatchNorm2d(256), nn.ReLU()) for _ in range(2)
        )
        self.score = nn.ModuleList(Heads() for _ in range(2))
        self.fc_ = nn.ModuleList([nn.Conv2d(256, 256, 1)])
        self.score_ = nn.ModuleList([nn.Conv2d(sum(_HEAD_CHANNELS), 256, 1)])

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the second stack's nine maps and its features, from RGB in 0–255."""
        mean, std = (image.new_tensor(values).view(3, 1, 1) for values in (_MEAN, _STD))
        x = self.layer1(F.relu(self.bn1(self.conv1((image - mean) / std))))
        x = self.layer3(self.layer2(F.max_pool2d(x, 2) if x.shape[2] >= 256 else x))
        features = self.fc[0](self.res[0](self.hg[0](x)))
        x = x + self.fc_[0](features) + self.score_[0](self.score[0](features))
        features = self.fc[1](self.res[1](self.hg[1](x)))
        return self.score[1](features), features


class WireframeDetector(nn.Module):
    tspan: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("tspan", torch.linspace(0, 1, 32).view(1, 1, 32))
        self.backbone = StackedHourglasses()
        self.fc1 = nn.Conv2d(256, 128, 1)
        self.fc2 = nn.Sequential(
            nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1)
        )

    @torch.no_grad()
    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return one image's segments (x1, y1, x2, y2), scores and junctions, in fractions."""
        maps, features = self.backbone(image)
        junctions = _junctions(maps[0])
        if len(junctions) < 2:
            return maps.new_zeros(0, 4), maps.new_zeros(0), junctions[:0]
        ends = _proposed_ends(maps[0].sigmoid())
        nearest = [((end[:, None] - junctions) ** 2).sum(2).argmin(1) for end in ends]
        pairs = torch.stack(nearest, 1).sort(1).values
        pairs = pairs[pairs[:, 0] != pairs[:, 1]].unique(dim=0)
        segments = junctions[pairs]
        features = self.fc1(features)[0]
        scores = torch.cat([self._score(features, part) for part in segments.split(_PAIRS_AT_ONCE)])
        kept, grid = scores > 0.05, maps.new_tensor([maps.shape[3], maps.shape[2]])
        return (segments[kept] / grid).flatten(1), scores[kept], junctions[pairs.unique()] / grid

    def _score(self, features: Tensor, segments: Tensor) -> Tensor:
        first, second = segments[..., None].unbind(1)
        x, y = (first * self.tspan + second * (1 - self.tspan) - 0.5).unbind(1)
        # Unlike grid_sample's, the weights come from the clamped corners, as they did in training.
        corners = [
            features[:, row, column] * row_weight * column_weight
            for row, row_weight in _corners(y, features.shape[1])
            for column, column_weight in _corners(x, features.shape[2])
        ]
        samples = torch.stack(corners).sum(0)
        pooled = rearrange(samples, "c n (point window) -> n (c point) window", window=4).amax(2)
        return self.fc2(pooled).sigmoid().flatten()


def _corners(position: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
    lower = position.floor().clamp(0, size - 1)
    upper = (lower + 1).clamp(0, size - 1)
    return [(lower.long(), upper - position), (upper.long(), position - lower)]


def _cells(maps: Tensor) -> Tensor:
    """Return the (x, y) of each cell, as `[2, height, width]`."""
    axes = (torch.arange(size, device=maps.device) for size in (maps.shape[2], maps.shape[1]))
    return torch.stack(torch.meshgrid(*axes, indexing="xy"))


def _junctions(maps: Tensor) -> Tensor:
    probability = maps[5:7].softmax(0)[1:]
    peaks = (probability * (probability == F.max_pool2d(probability, 3, 1, 1))).flatten()
    best = peaks.topk(min(300, int((peaks > 0.008).sum()))).indices
    return (_cells(maps) + maps[7:9].sigmoid()).flatten(1).T[best]


def _proposed_ends(field: Tensor) -> list[Tensor]:
    """Return each cell's guesses at the two ends of the line nearest to it."""
    angle = 2 * math.pi * (field[0] - 0.5)
    distances = torch.stack([field[3] - field[4], field[3], field[3] + field[4]])[:, None]
    limit = field.new_tensor([field.shape[2] - 1, field.shape[1] - 1])
    ends = []
    for sign, opening in ((1, field[1] * math.pi / 2), (-1, field[2] * math.pi / 2)):
        slope = sign * opening.sin().clamp(min=1e-3) / opening.cos().clamp(min=1e-3)
        step = torch.stack([angle.cos() - slope * angle.sin(), angle.sin() + slope * angle.cos()])
        points = rearrange(_cells(field) + 5 * distances * step, "d xy h w -> (d h w) xy")
        ends.append(torch.minimum(points.clamp(min=0), limit))
    return ends

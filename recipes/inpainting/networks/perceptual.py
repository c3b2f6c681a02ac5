"""Dilated ResNets, whose large receptive field LaMa's perceptual loss relies on."""

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from toolkit import UserError, files, require
from toolkit.checkpoint import load_weights, read_weights_file
from toolkit.data import built_in_photos

# Where LaMa's `weights_path` keeps the ADE20K encoder.
_ADE20K_FILE = "ade20k/ade20k-resnet50dilated-ppm_deepsup/encoder_epoch_20.pth"
# The mean square to which a timm network's stages are scaled; docs/inpainting.md has the method.
_STAGE_ENERGY = 0.05


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, inner: int, stride: int, dilation: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, inner, 1, bias=False), nn.BatchNorm2d(inner)
        self.conv2 = nn.Conv2d(inner, inner, 3, stride, dilation, dilation, bias=False)
        self.bn2 = nn.BatchNorm2d(inner)
        self.conv3, self.bn3 = nn.Conv2d(inner, 4 * inner, 1, bias=False), nn.BatchNorm2d(4 * inner)
        self.downsample = nn.Sequential()
        if inputs != 4 * inner:
            shortcut = nn.Conv2d(inputs, 4 * inner, 1, stride, bias=False)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(4 * inner))

    def forward(self, maps: Tensor) -> Tensor:
        x = F.relu(self.bn1(self.conv1(maps)))
        x = F.relu(self.bn2(self.conv2(x)))
        return F.relu(self.bn3(self.conv3(x)) + self.downsample(maps))


def _stage(inputs: int, inner: int, blocks: int, stride: int = 1, dilation: int = 1) -> nn.Module:
    first = Bottleneck(inputs, inner, stride, max(dilation // 2, 1))
    return nn.Sequential(
        first, *(Bottleneck(4 * inner, inner, 1, dilation) for _ in range(1, blocks))
    )


class Ade20kEncoder(nn.Module):
    """MIT CSAIL's ResNet-50 for scene parsing (Zhou et al., 2017)."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 3, 2, 1, bias=False), nn.BatchNorm2d(64)
        self.conv2, self.bn2 = nn.Conv2d(64, 64, 3, 1, 1, bias=False), nn.BatchNorm2d(64)
        self.conv3, self.bn3 = nn.Conv2d(64, 128, 3, 1, 1, bias=False), nn.BatchNorm2d(128)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.layer1 = _stage(128, 64, 3)
        self.layer2 = _stage(256, 128, 4, stride=2)
        self.layer3 = _stage(512, 256, 6, dilation=2)
        self.layer4 = _stage(1024, 512, 3, dilation=4)

    def forward(self, image: Tensor) -> list[Tensor]:
        x = F.relu(self.bn1(self.conv1(image)))
        x = F.relu(self.bn2(self.conv2(x)))
        x = self.maxpool(F.relu(self.bn3(self.conv3(x))))
        return [x := layer(x) for layer in (self.layer1, self.layer2, self.layer3, self.layer4)]


class PerceptualLoss(nn.Module):
    """The squared distance between two images' features, summed over a frozen network's stages."""

    mean: Tensor
    std: Tensor
    stage_weights: Tensor

    def __init__(self, network: nn.Module, batch_statistics: bool) -> None:
        super().__init__()
        self.network = network.requires_grad_(False).train(batch_statistics)
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))
        self.register_buffer("stage_weights", torch.ones(4))

    def features(self, image: Tensor) -> list[Tensor]:
        return self.network((image - self.mean) / self.std)

    def forward(self, prediction: Tensor, image: Tensor) -> Tensor:
        with torch.no_grad():
            targets = self.features(image)
        errors = torch.stack(list(map(F.mse_loss, self.features(prediction), targets)))
        return (errors * self.stage_weights).sum()

    @torch.no_grad()
    def calibrate(self) -> None:
        """Give each stage the same fixed energy. Networks differ in it by orders of magnitude."""
        photos = built_in_photos()
        chosen = (photos[index].rgb(128) for index in range(0, len(photos), 2))
        batch = np.stack(
            [cv2.resize(rgb, (128, 128), interpolation=cv2.INTER_AREA) for rgb in chosen]
        )
        features = self.features(torch.from_numpy(batch).permute(0, 3, 1, 2) / 255)
        self.stage_weights = _STAGE_ENERGY / torch.stack(
            [tensor.square().mean() for tensor in features]
        )


def load_perceptual_loss(
    name: str, batch_statistics: bool, pretrained: bool = True
) -> PerceptualLoss:
    """From `timm/NAME`, or from the ADE20K encoder's file or LaMa's folder for it."""
    if not name.startswith("timm/"):
        return PerceptualLoss(
            _from_ade20k(name) if pretrained else Ade20kEncoder(), batch_statistics
        )
    loss = PerceptualLoss(_from_timm(name, pretrained), batch_statistics)
    if pretrained:
        loss.calibrate()
    return loss


def _from_ade20k(name: str) -> nn.Module:
    path = files.user_path(name)
    path = path / _ADE20K_FILE if path.is_dir() else path
    require(
        path.is_file(),
        f"the perceptual network's file {path} does not exist; one that downloads by itself is "
        "--losses.perceptual_network timm/resnet50.a1_in1k",
    )
    # The published file also holds the working buffers of its authors' own batch norm.
    leftovers = ("._tmp_running_mean", "._tmp_running_var", "._running_iter")
    weights = {
        key: tensor
        for key, tensor in read_weights_file(path).items()
        if not key.endswith(leftovers)
    }
    encoder = Ade20kEncoder()
    load_weights(encoder, weights, path)
    return encoder


def _from_timm(name: str, pretrained: bool) -> nn.Module:
    import timm

    try:
        return timm.create_model(
            name.removeprefix("timm/"),
            pretrained=pretrained,
            features_only=True,
            out_indices=(-4, -3, -2, -1),
            output_stride=8,
        )
    except Exception as error:  # timm and the Hub client share no base class for theirs.
        cause = " ".join(str(error).split())[:200]
        raise UserError(
            f"the perceptual network {name} could not be loaded ({cause}). Name another with "
            "--losses.perceptual_network, or do without it: --losses.perceptual 0"
        ) from None

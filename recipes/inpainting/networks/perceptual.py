"""Dilated ResNets, whose large receptive field LaMa's perceptual loss relies on."""

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from toolkit import UserError, files, require
from toolkit.checkpoint import load_weights, read_weights_file
from toolkit.data import built_in_photos

# LaMa's `weights_path` keeps the ADE20K encoder here.
_ADE20K_FILE = "ade20k/ade20k-resnet50dilated-ppm_deepsup/encoder_epoch_20.pth"
# A timm network's stages are scaled to this mean square. The paper's weight then makes the term
# about twice the L1 term on blurred fills; unscaled, it would be over a hundred times.
_STAGE_ENERGY = 0.05


class Ade20kEncoder(nn.Module):
    """MIT CSAIL's ResNet-50 for scene parsing (Zhou et al., 2017)."""

    def __init__(self) -> None:
        from torchvision.models.resnet import Bottleneck, resnet50

        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 3, 2, 1, bias=False), nn.BatchNorm2d(64)
        self.conv2, self.bn2 = nn.Conv2d(64, 64, 3, 1, 1, bias=False), nn.BatchNorm2d(64)
        self.conv3, self.bn3 = nn.Conv2d(64, 128, 3, 1, 1, bias=False), nn.BatchNorm2d(128)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        resnet = resnet50(replace_stride_with_dilation=[False, True, True])
        self.layer1, self.layer2 = resnet.layer1, resnet.layer2
        self.layer3, self.layer4 = resnet.layer3, resnet.layer4
        # The stem above gives twice the channels of torchvision's.
        shortcut = nn.Sequential(nn.Conv2d(128, 256, 1, bias=False), nn.BatchNorm2d(256))
        self.layer1[0] = Bottleneck(128, 64, downsample=shortcut)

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
        squares = [cv2.resize(rgb, (128, 128), interpolation=cv2.INTER_AREA) for rgb in chosen]
        features = self.features(torch.from_numpy(np.stack(squares)).permute(0, 3, 1, 2) / 255)
        energies = torch.stack([maps.square().mean() for maps in features])
        self.stage_weights = _STAGE_ENERGY / energies


def load_perceptual_loss(
    name: str, batch_statistics: bool, pretrained: bool = True
) -> PerceptualLoss:
    """Load the loss on `timm/NAME`, or on the ADE20K encoder's file or LaMa's folder for it."""
    if not name.startswith("timm/"):
        encoder = _from_ade20k(name) if pretrained else Ade20kEncoder()
        return PerceptualLoss(encoder, batch_statistics)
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
    saved = read_weights_file(path)
    weights = {key: tensor for key, tensor in saved.items() if not key.endswith(leftovers)}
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

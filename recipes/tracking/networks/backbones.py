"""The backbones: the paper's FBNet-C and ResNet-50, and any timm model that yields feature maps."""

from collections import OrderedDict
from contextlib import suppress
from typing import Any

import timm
import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from recipes.tracking.config import PUBLISHED_BACKBONES, ModelConfig
from toolkit import UserError, require
from toolkit.checkpoint import read_weights_file

# A row holds an FBNet block's group and name in the published checkpoints, its kernel, stride,
# hidden channels and output channels, and its name in timm's fbnetc_100.
_BLOCKS = (
    (0, "xif1_0", 3, 1, 16, 16, "0.0"),
    (1, "xif2_0", 3, 2, 96, 24, "1.0"),
    (1, "xif2_2", 3, 1, 24, 24, "1.1"),
    (2, "xif2_3", 3, 1, 24, 24, "1.2"),
    (2, "xif3_0", 5, 2, 144, 32, "2.0"),
    (2, "xif3_1", 5, 1, 96, 32, "2.1"),
    (2, "xif3_2", 5, 1, 192, 32, "2.2"),
    (3, "xif3_3", 3, 1, 192, 32, "2.3"),
    (3, "xif4_0", 5, 2, 192, 64, "3.0"),
    (3, "xif4_1", 5, 1, 192, 64, "3.1"),
    (3, "xif4_2", 5, 1, 384, 64, "3.2"),
    (3, "xif4_3", 5, 1, 384, 64, "3.3"),
    (3, "xif4_4", 5, 1, 384, 112, "4.0"),
    (3, "xif4_5", 5, 1, 672, 112, "4.1"),
    (3, "xif4_6", 5, 1, 672, 112, "4.2"),
    (3, "xif4_7", 5, 1, 336, 112, "4.3"),
)
_IMAGENET_MODELS = {"s_tiny": "fbnetc_100.rmsp_in1k", "s_small": "resnet50.a1_in1k"}
_RESNET_LAYERS = ("conv1", "bn1", "act1", "maxpool", "layer1", "layer2", "layer3")
# Transformers must be told to take more than one input size. Each family has its own option.
_SIZE_OPTIONS: tuple[dict[str, Any], ...] = (
    {},
    {"dynamic_img_size": True, "dynamic_img_pad": True},
    {"strict_img_size": False},
)


class ConvNorm(nn.Module):
    """A convolution and its batch norm."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, groups: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups)
        self.bn = nn.BatchNorm2d(outputs, momentum=0.003)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(self.conv(x))


class InvertedResidual(nn.Module):
    """An optional expansion, a depthwise convolution and a linear projection."""

    def __init__(self, inputs: int, kernel: int, stride: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.pw = ConvNorm(inputs, hidden, 1, stride=1, groups=1) if hidden != inputs else None
        self.dw = ConvNorm(hidden, hidden, kernel, stride, groups=hidden)
        self.pwl = ConvNorm(hidden, outputs, 1, stride=1, groups=1)
        self.is_residual = stride == 1 and inputs == outputs
        if self.is_residual:
            nn.init.zeros_(self.pwl.bn.weight)

    def forward(self, x: Tensor) -> Tensor:
        y = self.pwl(self.dw(self.pw(x).relu() if self.pw else x).relu())
        return x + y if self.is_residual else y


class FBNet(nn.Sequential):
    """FBNet-C (Wu et al., 2019) up to stride 16: S-Tiny's backbone."""

    channels = 112

    def __init__(self) -> None:
        groups: list[OrderedDict[str, nn.Module]] = [OrderedDict() for _ in range(4)]
        groups[0].update(xif0_0=ConvNorm(3, 16, 3, stride=2, groups=1), relu=nn.ReLU())
        inputs = 16
        for group, name, kernel, stride, hidden, outputs, _ in _BLOCKS:
            groups[group][name] = InvertedResidual(inputs, kernel, stride, hidden, outputs)
            inputs = outputs
        super().__init__(*map(nn.Sequential, groups))

    def load_timm(self, source: Any) -> None:
        """Load the weights of timm's fbnetc_100.

        Three of its residual blocks have an expansion layer that these lack. They are not loaded,
        and start as the identity.
        """
        _load_unit(self.get_submodule("0.xif0_0"), source.conv_stem, source.bn1)
        for group, name, *_, timm_name in _BLOCKS:
            block: Any = self.get_submodule(f"{group}.{name}")
            if block.pw:
                pretrained = source.blocks.get_submodule(timm_name)
                _load_unit(block.pw, pretrained.conv_pw, pretrained.bn1)
                _load_unit(block.dw, pretrained.conv_dw, pretrained.bn2)
                _load_unit(block.pwl, pretrained.conv_pwl, pretrained.bn3)


def _load_unit(unit: Any, conv: nn.Module, norm: nn.Module) -> None:
    """Load a `ConvNorm` from a convolution that has no bias, and its batch norm."""
    unit.conv.load_state_dict({**conv.state_dict(), "bias": 0 * unit.bn.bias})
    unit.bn.load_state_dict(norm.state_dict())


class ResNet50(nn.Sequential):
    """ResNet-50 up to stride 16: S-Small's backbone."""

    channels = 1024

    def __init__(self) -> None:
        super().__init__(*map(timm.create_model("resnet50").get_submodule, _RESNET_LAYERS))

    def load_timm(self, source: nn.Module) -> None:
        for layer, name in zip(self, _RESNET_LAYERS, strict=True):
            layer.load_state_dict(source.get_submodule(name).state_dict())


class TimmBackbone(nn.Module):
    """The chosen stages of a timm model, each resized to the score map's grid and concatenated."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.stride = config.stride
        self.options = _timm_options(config)
        body: Any = timm.create_model(_timm_name(config), **self.options)
        self.body, self.channels = body, sum(body.feature_info.channels())

    def forward(self, x: Tensor) -> Tensor:
        grid = (x.shape[2] // self.stride, x.shape[3] // self.stride)
        maps = self.body(x)
        if getattr(self.body, "output_fmt", None) == "NHWC":
            maps = [rearrange(y, "b h w c -> b c h w") for y in maps]
        maps = [y if y.shape[2:] == grid else F.interpolate(y, grid, mode="bilinear") for y in maps]
        return torch.cat(maps, dim=1)

    def load_timm(self, source: nn.Module) -> None:
        self.body.load_state_dict(source.state_dict())


Backbone = FBNet | ResNet50 | TimmBackbone


def check_backbone(config: ModelConfig) -> None:
    """Refuse at once a backbone that could not be built."""
    if config.backbone not in PUBLISHED_BACKBONES:
        _timm_options(config)


def build_backbone(config: ModelConfig) -> Backbone:
    """Build the backbone with random weights. Nothing is downloaded."""
    if config.backbone == "s_tiny":
        return FBNet()
    return ResNet50() if config.backbone == "s_small" else TimmBackbone(config)


def load_imagenet(backbone: Backbone, config: ModelConfig) -> None:
    """Load timm's pretrained weights, from `config.pretrained_file` or else from the Hub."""
    name = _timm_name(config)
    options = dict(backbone.options) if isinstance(backbone, TimmBackbone) else {}
    if config.pretrained_file:
        weights = read_weights_file(config.pretrained_file)
        options["pretrained_cfg_overlay"] = {"state_dict": weights}
    try:
        source = timm.create_model(name, pretrained=True, **options)
    except Exception as error:  # The Hub client's errors share no base class.
        raise UserError(
            f"could not load ImageNet weights for {name} from "
            f"{config.pretrained_file or 'the Hub'} ({type(error).__name__}). Name a file of them "
            "with --model.pretrained_file, or start without: --model.pretrained false"
        ) from None
    backbone.load_timm(source)


def _timm_options(config: ModelConfig) -> dict[str, Any]:
    """Return the `timm.create_model` arguments that yield the chosen stages for both crop sizes."""
    name = _timm_name(config)
    require(
        timm.is_model(name),
        f"model.backbone {config.backbone} is not s_tiny, s_small or a model that timm lists",
    )
    for options in _SIZE_OPTIONS:
        with suppress(AssertionError, RuntimeError, TypeError, ValueError):
            with torch.device("meta"):
                model: Any = timm.create_model(name, features_only=True, **options).eval()
                for size in (config.template_size, config.search_size):
                    model(torch.empty(1, 3, size, size))
            indices = _stage_indices(model.feature_info, config)
            return {"features_only": True, "out_indices": indices, **options}
    raise UserError(
        f"model.backbone {config.backbone} gives no feature maps for crops of "
        f"{config.template_size} and {config.search_size} pixels; choose other sizes, or another"
    )


def _stage_indices(features: Any, config: ModelConfig) -> list[int]:
    last_at = {stage["reduction"]: index for index, stage in enumerate(features.info)}
    wanted = sorted(set(config.stages or [config.stride]))
    require(
        last_at.keys() >= set(wanted),
        f"{config.backbone} has stages of stride {list(last_at)}, not {wanted}; "
        "choose among them with --model.stages",
    )
    return [last_at[stride] for stride in wanted]


def _timm_name(config: ModelConfig) -> str:
    return _IMAGENET_MODELS.get(config.backbone, config.backbone.removeprefix("timm/"))

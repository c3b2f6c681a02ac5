"""The backbones: the paper's two, and any timm model that yields feature maps."""

from contextlib import suppress
from typing import Any

import timm
import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from recipes.tracking.config import PUBLISHED_BACKBONES, ModelConfig
from recipes.tracking.networks.fbnet import FBNet
from toolkit import UserError, require
from toolkit.checkpoint import read_weights_file

_IMAGENET_MODELS = {"s_tiny": "fbnetc_100.rmsp_in1k", "s_small": "resnet50.a1_in1k"}
_RESNET_LAYERS = ("conv1", "bn1", "act1", "maxpool", "layer1", "layer2", "layer3")
# Transformers must be told to take more than one input size. Each family has its own option.
_SIZE_OPTIONS: tuple[dict[str, Any], ...] = (
    {},
    {"dynamic_img_size": True, "dynamic_img_pad": True},
    {"strict_img_size": False},
)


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
    """The backbone with random weights. Nothing is downloaded."""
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
    """The `timm.create_model` arguments that yield the chosen stages for both crop sizes."""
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

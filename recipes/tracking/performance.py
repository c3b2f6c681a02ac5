"""Optimisations for speed, applied to the network from outside. `--plain` turns them off."""

from contextlib import suppress

from timm.models.resnet import Bottleneck
from torch import nn
from torch.fx.experimental.optimization import fuse

from recipes.tracking.networks.backbones import (
    ConvNorm,
    FBNet,
    InvertedResidual,
    ResNet50,
    TimmBackbone,
)
from recipes.tracking.networks.heads import Heads, MixedFiltration
from recipes.tracking.networks.siamabc import SiamABC
from toolkit.performance import Performance

_KNOWN_LAYERS = {nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.MaxPool2d, nn.Identity, nn.Sequential}
_KNOWN_BLOCKS = {FBNet, ConvNorm, InvertedResidual, ResNet50, Bottleneck}


def optimize(model: SiamABC, performance: Performance) -> SiamABC:
    """Move the model to its device, and compile its regions for training."""
    performance.place(model)
    performance.compile_regions(model, FBNet, ResNet50, TimmBackbone, Heads, MixedFiltration)
    return model


def optimize_for_inference(model: SiamABC, performance: Performance) -> SiamABC:
    """Fold the backbone's batch norms into its convolutions. The model can then no longer train.

    Folding traces the backbone's code, so it follows an edited `forward`. A backbone with an
    unknown layer, or with code that cannot be traced, stays as it is.
    """
    model.eval()
    if not performance.plain and all(map(_is_known, model.encoder.modules())):
        with suppress(RuntimeError, TypeError, ValueError):  # torch.fx raises these in tracing.
            model.encoder = fuse(model.encoder, inplace=True)  # type: ignore[assignment]
    return performance.place(model)


def _is_known(module: nn.Module) -> bool:
    """Tell whether folding is safe. It could lose a subclass, a hook or a replaced `forward`."""
    is_altered = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return type(module) in _KNOWN_LAYERS | _KNOWN_BLOCKS and not is_altered

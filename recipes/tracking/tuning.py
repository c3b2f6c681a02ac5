"""The tracker's fast forms, which compute the same things."""

from torch.fx.experimental.optimization import fuse

from recipes.tracking.networks.backbones import ResNet50, TimmBackbone
from recipes.tracking.networks.fbnet import FBNet
from recipes.tracking.networks.heads import Heads
from recipes.tracking.networks.layers import MixedFiltration
from recipes.tracking.networks.siamabc import SiamABC
from toolkit.performance import Performance


def tune(network: SiamABC, tuning: Performance) -> SiamABC:
    """For training."""
    tuning.place(network)
    tuning.compile_regions(network, FBNet, ResNet50, TimmBackbone, Heads, MixedFiltration)
    return network


def freeze(network: SiamABC, tuning: Performance) -> SiamABC:
    """For tracking alone: the backbone's batch norms are folded into its convolutions for good."""
    network.eval()
    if not tuning.plain and not isinstance(network.encoder, TimmBackbone):
        network.encoder = fuse(network.encoder, inplace=True)  # type: ignore[assignment]
    return tuning.place(network)

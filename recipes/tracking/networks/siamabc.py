"""SiamABC (Zaveri et al., WACV 2025), and FEAR (Borsuk et al., ECCV 2022), which it extends."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Self

import torch
from einops import einsum, pack, rearrange, unpack
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.nn import functional as F

from recipes.tracking.config import ModelConfig
from recipes.tracking.networks.backbones import build_backbone
from recipes.tracking.networks.heads import Heads, MixedFiltration

PROJECTOR_KEYS = ("classifier.", "predictor.")
_POOLED_SIDE = 6
# FEAR mixes its templates by interpolation, with this share of the dynamic one.
_DYNAMIC_SHARE = 0.3


def crop_sides(config: ModelConfig) -> dict[str, int]:
    """Return the names of the network's inputs, in order, with the side of each."""
    searches = ("search", "dynamic_search") if config.dynamic_search else ("search",)
    templates = dict.fromkeys(("template", "dynamic_template"), config.template_size)
    return templates | dict.fromkeys(searches, config.search_size)


def random_crops(config: ModelConfig, count: int, seed: int = 0) -> dict[str, Tensor]:
    """Return a batch of noise for each input, to export or time the network with."""
    generator = torch.Generator().manual_seed(seed)
    return {
        name: torch.randint(256, (count, side, side, 3), generator=generator, dtype=torch.uint8)
        for name, side in crop_sides(config).items()
    }


class SiamABC(nn.Module):
    """A Siamese network over square uint8 RGB crops, `[batch, height, width, 3]`.

    Training calls `forward`. Tracking calls `embed`, `mix` and `track`, so as to embed each
    template once. A change to how `forward` joins the parts belongs in `track` too.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = build_backbone(config).requires_grad_(not config.frozen)
        self.neck = _neck(self.encoder.channels, config.width)
        if config.architecture == "siamabc":
            self.polarized_self_attention = MixedFiltration(2 * config.width, 2)
            self.attention_neck = _neck(2 * config.width, config.width)
        self.connect_model = Heads(config)
        if config.projector_width:
            self.classifier, self.predictor = _projector(config), _predictor(config)
        self.register_buffer("mean", 255 * torch.tensor(IMAGENET_DEFAULT_MEAN), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(IMAGENET_DEFAULT_STD), persistent=False)
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.encoder.train(mode and not self.config.frozen)
        if self.config.architecture == "fear":
            # Its batch norms were published folded in, so they keep their statistics.
            for part in (self.encoder, self.neck, self.connect_model):
                part.eval()
        return self

    def embed(self, *crops: Tensor) -> list[Tensor]:
        """Return the features of each batch of crops."""
        standardised = [(crop.float() - self.mean) / self.std for crop in crops]
        # The inputs are made contiguous, so that the weights' memory format alone decides whether
        # convolutions run channels-last.
        maps = [self.encoder(rearrange(x, "b h w c -> b c h w").contiguous()) for x in standardised]
        return self._apply_neck(self.neck, maps)

    def mix(self, *pairs: Sequence[Tensor]) -> list[Tensor]:
        """Fuse each (template, dynamic template) or (dynamic search, search) pair of features."""
        if self.config.architecture == "fear":
            return [first.lerp(second, _DYNAMIC_SHARE) for first, second in pairs]
        maps = [self.polarized_self_attention(torch.cat(list(pair), dim=1)) for pair in pairs]
        return self._apply_neck(self.attention_neck, maps)

    def _apply_neck(self, neck: nn.Module, maps: list[Tensor]) -> list[Tensor]:
        if not self.training or self.config.correlation == "dot":
            return [neck(features) for features in maps]
        # Cosine correlation compares the maps directly, so batch norm must see them as one batch.
        cells, shapes = pack([rearrange(x, "b c h w -> b h w c") for x in maps], "b * c")
        cells = rearrange(neck(rearrange(cells, "b (n w) c -> b c n w", w=1)), "b c n 1 -> b n c")
        return [rearrange(x, "b h w c -> b c h w") for x in unpack(cells, shapes, "b * c")]

    def track(
        self, mixed_template: Tensor, dynamic: Tensor | None, search: Tensor, adaptation: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return one frame's logits, distances and features, from its crop and cached features.

        `dynamic` is the embedded dynamic search crop, if the model has one. `mixed_template` may
        have several batches, end to end, which then share the backbone's work.
        """
        (current,) = self.embed(search)
        (mixed,) = self.mix((current if dynamic is None else dynamic, current))
        copies = mixed_template.shape[0] // search.shape[0]
        repeated = (maps.repeat(copies, 1, 1, 1) for maps in (mixed, current))
        logits, distances = self.connect_model(mixed_template, *repeated, adaptation)
        return logits, distances, current

    def forward(
        self,
        template: Tensor,
        dynamic_template: Tensor,
        search: Tensor,
        dynamic_search: Tensor | None = None,
        adaptation: float = 0.0,
    ) -> dict[str, Tensor]:
        """Return `logits`, `distances` and, with a projector, `projections` and `predictions`.

        The last two have a row each for the mixed template, the mixed search and the plain search.
        """
        searches = [search] if dynamic_search is None else [dynamic_search, search]
        first, latest, *regions = self.embed(template, dynamic_template, *searches)
        current = regions[-1]
        mixed_template, mixed_search = self.mix((first, latest), (regions[0], current))
        logits, distances = self.connect_model(mixed_template, mixed_search, current, adaptation)
        outputs = {"logits": logits, "distances": distances}
        if self.config.projector_width:
            rows = [self.classifier(_pool(x)) for x in (mixed_template, mixed_search, current)]
            outputs["projections"] = torch.stack(rows)
            outputs["predictions"] = torch.stack([self.predictor(row) for row in rows])
        return outputs


def _neck(inputs: int, outputs: int) -> nn.Sequential:
    layers = nn.Sequential(nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs))
    return nn.Sequential(OrderedDict(downsample=layers))


def _pool(features: Tensor) -> Tensor:
    """Average-pool by a matrix product, as torch's pooling has no repeatable gradient on a GPU."""
    identity = torch.eye(features.shape[2], device=features.device)
    shares = F.adaptive_avg_pool1d(identity, _POOLED_SIDE)
    return einsum(features, shares, shares, "b c h w, h y, w x -> b c y x").flatten(1)


def _dense(inputs: int, outputs: int, affine: bool = True) -> list[nn.Module]:
    return [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs, affine=affine)]


def _projector(config: ModelConfig) -> nn.Sequential:
    width = config.projector_width
    hidden = [*_dense(config.width * _POOLED_SIDE**2, width), nn.ReLU(), *_dense(width, width)]
    return nn.Sequential(*hidden, nn.ReLU(), *_dense(width, width, affine=False))


def _predictor(config: ModelConfig) -> nn.Sequential:
    width, bottleneck = config.projector_width, config.predictor_width
    return nn.Sequential(*_dense(width, bottleneck), nn.ReLU(), nn.Linear(bottleneck, width))

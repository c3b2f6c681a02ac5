"""The optimisations compute what the network does, however that has been edited."""

import pytest
import torch
from torch import nn

from recipes.tracking.config import ModelConfig, TrackerConfig
from recipes.tracking.networks.backbones import ConvNorm
from recipes.tracking.networks.siamabc import SiamABC, random_crops
from recipes.tracking.performance import optimize_for_inference, track_on_cpu
from toolkit.performance import Performance


class ShiftedNorm(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) + 1


def build(backbone="s_tiny"):
    return SiamABC(ModelConfig(backbone, stride=16, width=8, projector_width=0)).eval()


@torch.no_grad()
def norms_left_after_folding(model):
    images = torch.randn(1, 3, 32, 32)
    expected = model.encoder(images)
    optimize_for_inference(model, Performance(torch.device("cpu")))
    torch.testing.assert_close(model.encoder(images), expected, rtol=1e-4, atol=1e-5)
    return sum(isinstance(module, nn.BatchNorm2d) for module in model.encoder.modules())


@pytest.mark.parametrize("backbone", ["s_tiny", "s_small"])
def test_the_published_backbones_are_folded(backbone):
    assert norms_left_after_folding(build(backbone)) == 0


@pytest.mark.parametrize(
    "edit",
    [
        lambda stem: setattr(stem, "bn", ShiftedNorm(16).eval()),
        lambda stem: setattr(stem, "bn", nn.GroupNorm(4, 16)),
        lambda stem: setattr(stem.bn, "forward", torch.tanh),
        lambda stem: stem.bn.register_forward_hook(lambda module, inputs, output: output + 1),
        lambda stem: stem.bn.register_forward_pre_hook(lambda module, inputs: inputs[0] + 1),
    ],
    ids=["subclass", "unknown layer", "replaced forward", "hook", "pre-hook"],
)
def test_folding_steps_aside_for_what_it_does_not_know(edit):
    model = build()
    edit(model.encoder[0].xif0_0)
    assert norms_left_after_folding(model) > 0


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.bn(self.conv(x).tanh()),
        lambda self, x: self.bn(self.conv(x if x.sum() > 0 else -x)),
    ],
    ids=["activation before the norm", "untraceable"],
)
def test_an_edited_forward_is_kept(monkeypatch, forward):
    monkeypatch.setattr(ConvNorm, "forward", forward)
    assert norms_left_after_folding(build()) > 0


@torch.no_grad()
@pytest.mark.parametrize("is_traceable", [True, False])
def test_tracking_on_a_cpu_gives_the_edited_networks_outputs(is_traceable):
    config = ModelConfig("s_tiny", stride=16, width=8, correlation="dot", dynamic_search=True)
    model = SiamABC(config).eval()
    edit = torch.tanh if is_traceable else lambda x: x if x.sum() > 0 else -x
    model.neck.register_forward_hook(lambda module, inputs, output: edit(output))
    track = track_on_cpu(model, TrackerConfig(anchor=0.5), Performance(torch.device("cpu")))
    assert (track != model.track) == is_traceable
    searches = random_crops(model.config, 2, seed=1)["search"]
    inputs = torch.randn(4, 8, 3, 3), torch.randn(2, 8, 6, 6), searches, 0.1
    torch.testing.assert_close(track(*inputs), model.track(*inputs), rtol=1e-4, atol=1e-4)

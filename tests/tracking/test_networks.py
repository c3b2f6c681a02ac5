"""Backbones and heads, beyond what the reference outputs cover."""

import pytest
import timm
import torch
from safetensors.torch import save_file

from recipes.tracking.config import ModelConfig
from recipes.tracking.networks.backbones import build_backbone, check_backbone, load_imagenet
from recipes.tracking.networks.heads import Tower, centred, correlate
from recipes.tracking.networks.siamabc import SiamABC, crop_sides
from toolkit import UserError


def random_crops(config, count=2):
    sides = crop_sides(config).values()
    return [torch.randint(256, (count, side, side, 3), dtype=torch.uint8) for side in sides]


@pytest.mark.parametrize(
    ("backbone", "stages"),
    [("timm/test_resnet.r160_in1k", [4, 8, 16]), ("test_efficientnet", []), ("test_vit", [16])],
)
def test_timm_backbones_give_a_cell_for_each_stride(backbone, stages):
    config = ModelConfig(backbone, stages=stages, width=8)
    outputs = SiamABC(config)(*random_crops(config))
    assert outputs["logits"].shape == (2, 1, 12, 12)
    assert outputs["distances"].shape == (2, 4, 12, 12)


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        ("resnet19", "not s_tiny, s_small or a model that timm lists"),
        ("test_vit", r"stride \[16\]"),
    ],
)
def test_an_unfit_backbone_is_named(backbone, message):
    with pytest.raises(UserError, match=message):
        check_backbone(ModelConfig(backbone))


@torch.no_grad()
def test_s_tiny_takes_timms_weights_without_the_three_blocks_that_differ():
    source = timm.create_model("fbnetc_100").eval()
    for module in source.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.1)
    save_file(source.state_dict(), "imagenet.safetensors")
    config = ModelConfig("s_tiny", pretrained_file="imagenet.safetensors")
    backbone, pixels = build_backbone(config).eval(), torch.randn(1, 3, 64, 64)
    load_imagenet(backbone, config)
    kept = [source.conv_stem, source.bn1, source.blocks[1][0], *source.blocks[2:5]]
    torch.testing.assert_close(backbone(pixels), torch.nn.Sequential(*kept)(pixels))


def test_a_frozen_backbone_keeps_its_statistics_and_gets_no_gradient():
    config = ModelConfig("test_resnet", frozen=True, width=8)
    network = SiamABC(config).train()
    before = {key: tensor.clone() for key, tensor in network.encoder.state_dict().items()}
    network(*random_crops(config))["logits"].square().sum().backward()
    torch.testing.assert_close(dict(network.encoder.state_dict()), before, rtol=0, atol=0)
    assert all(tensor.grad is None for tensor in network.encoder.parameters())
    assert all(tensor.grad.any() for tensor in network.neck.parameters())


def test_centred_maps_all_peak_at_the_targets_centre():
    search = torch.nn.functional.normalize(torch.randn(1, 32, 12, 12))
    maps = centred(correlate(search[..., 2:6, 5:9], search))
    assert maps.flatten(2).argmax(2).unique().tolist() == [4 * 12 + 7]


@torch.no_grad()
def test_adaptation_does_not_mix_targets():
    config = ModelConfig("test_resnet", width=8)
    network, crops = SiamABC(config).eval(), random_crops(config)
    together = network(*crops, adaptation=0.5)["logits"]
    alone = network(*(tensor[:1] for tensor in crops), adaptation=0.5)["logits"]
    torch.testing.assert_close(together[:1], alone, rtol=1e-4, atol=1e-4)


class DoubledNorm(torch.nn.BatchNorm2d):
    def forward(self, x):
        return 2 * super().forward(x)


@torch.no_grad()
def test_adaptation_runs_an_edited_tower_as_written():
    tower, x = Tower(4, 4).eval(), torch.randn(2, 4, 5, 5)
    plain = tower(x, 0.5)
    tower[1] = DoubledNorm(4).eval()
    tower.append(torch.nn.Tanh())
    torch.testing.assert_close(tower(x, 0.5), (2 * plain).tanh())
    assert not tower[1].running_mean.any()

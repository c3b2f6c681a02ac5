"""The parts that download a network, with random weights in its place."""

from functools import partial

import numpy as np
import pytest
import timm
import torch
from torch import nn

from recipes.inpainting import metrics
from recipes.inpainting.networks.perceptual import load_perceptual_loss
from tests.inpainting.tiny import picture
from toolkit import UserError


def test_the_perceptual_loss_is_dilated_frozen_and_free_of_its_networks_scale(monkeypatch):
    create = timm.create_model

    def scaled(name, pretrained, scale, **options):
        torch.manual_seed(0)
        network = create(name, **options)
        network.conv1.weight.data *= scale
        return network

    images = (
        torch.from_numpy(np.stack([picture(0, 32, 32), picture(1, 32, 32)])).permute(0, 3, 1, 2)
        / 255
    )
    values = []
    for scale in (1, 30):
        monkeypatch.setattr(timm, "create_model", partial(scaled, scale=scale))
        loss = load_perceptual_loss("timm/resnet18", batch_statistics=False)
        values.append(loss(images[:1], images[1:]).item())
    assert values[0] == pytest.approx(values[1], rel=1e-3)
    assert 0 < values[0] < 0.2
    assert [feature.shape[-1] for feature in loss.features(images)] == [8, 4, 4, 4]
    assert not any(one.requires_grad for one in loss.parameters())
    assert not loss.network.training


def test_a_network_that_cannot_be_had_names_the_way_out():
    with pytest.raises(UserError, match=r"timm/no_such_net could not be loaded.*perceptual 0"):
        load_perceptual_loss("timm/no_such_net", batch_statistics=False)


class MeanColour(nn.Module):
    num_features = 3

    def forward(self, pictures):
        return pictures.double().mean((2, 3))


def test_the_frechet_distance_sees_a_shift_in_the_features(monkeypatch):
    monkeypatch.setattr(metrics, "DinoFeatures", MeanColour)
    scores = metrics.LearnedScores(["dino"], torch.device("cpu"))
    for shift in (2, 0):
        for seed in range(8):
            true = picture(seed) // 2
            scores.add(true, true + shift)
        assert scores.finish(8)["dino_fd"] == pytest.approx(3 * shift**2, abs=1e-3)


def test_lpips_is_zero_only_for_equal_pictures(monkeypatch):
    import torchvision

    build = torchvision.models.alexnet
    monkeypatch.setattr(torchvision.models, "alexnet", lambda weights: build())
    scores = metrics.LearnedScores(["lpips"], torch.device("cpu"))
    assert scores.add(picture(0), picture(0)) == {"lpips": 0}
    assert scores.add(picture(0), picture(1))["lpips"] > 0

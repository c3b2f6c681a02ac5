import copy

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from recipes.inpainting.model import InpaintingModel
from recipes.inpainting.networks import winograd
from recipes.inpainting.performance import optimize_for_inference
from tests.inpainting.tiny import box_hole, picture, tiny_config
from toolkit.performance import Performance


@pytest.mark.parametrize("sides", [(10, 10), (3, 3), (9, 16)])
def test_it_is_the_convolution(sides):
    maps, weight = torch.randn(2, 5, *sides), torch.randn(7, 5, 3, 3)
    expected = F.conv2d(maps, weight)
    torch.testing.assert_close(winograd.winograd_conv(maps, weight), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "options", [{"padding": 1}, {"stride": 2}, {"dilation": 2}, {"bias": True}, {"groups": 2}]
)
def test_any_other_convolution_runs_as_it_is(options, monkeypatch):
    monkeypatch.setattr(winograd, "_FEWEST_CHANNELS", 1)
    conv, maps = torch.nn.Conv2d(4, 4, 3, **{"bias": False} | options), torch.randn(1, 4, 50, 50)
    with winograd.WinogradConvolutions():
        output = conv(maps)
    assert torch.equal(output, conv(maps))


def test_a_wide_generator_uses_it_and_fills_as_the_plain_one_does(monkeypatch):
    calls, convolve = [], winograd.winograd_conv
    monkeypatch.setattr(winograd, "_FEWEST_PIXELS", 1)
    monkeypatch.setattr(winograd, "winograd_conv", lambda *args: calls.append(1) or convolve(*args))
    plain = InpaintingModel.build(tiny_config(lama=True, generator={"width": 64, "blend": False}))
    fast = optimize_for_inference(copy.deepcopy(plain), Performance(torch.device("cpu")))
    inputs = picture(0, 48, 56)[None], box_hole(48, 56)[None]
    assert np.abs(fast.fill(*inputs)[0].astype(int) - plain.fill(*inputs)[0]).max() <= 1
    assert len(calls) == 4

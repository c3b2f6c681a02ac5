"""Undocumented PyTorch behaviour that `recipes.volumes.performance` relies on."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode


def call_of(function, layer):
    calls = {}

    class Record(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls[func] = args, kwargs
            return func(*args, **(kwargs or {}))

    with Record():
        layer(torch.randn(1, 2, 4, 4, 4))
    return calls[function]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_mkldnn_convolution_takes_padding_before_stride():
    maps, weight = torch.randn(1, 2, 6, 6, 6), torch.randn(3, 2, 3, 3, 3)
    actual = torch.mkldnn_convolution(maps, weight, None, [1] * 3, [2] * 3, [1] * 3, 1)
    expected = F.conv3d(maps, weight, stride=2, padding=1)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_conv3d_passes_its_options_by_position():
    args, kwargs = call_of(F.conv3d, nn.Conv3d(2, 2, 3, stride=2))
    assert args[3:] == ((2, 2, 2), (0, 0, 0), (1, 1, 1), 1)
    assert not kwargs


def test_instance_norm_passes_its_options_by_keyword():
    args, kwargs = call_of(F.instance_norm, nn.InstanceNorm3d(2))
    assert len(args) == 1
    assert {"running_mean", "use_input_stats", "weight", "bias", "eps"} <= kwargs.keys()

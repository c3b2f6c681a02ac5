"""The optimised predictor computes what the network does, also after the network is edited."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from recipes.volumes.config import ModelConfig
from recipes.volumes.networks.network import Network
from recipes.volumes.performance import predictor
from toolkit.performance import Performance

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


class StandardisedConv(nn.Conv3d):
    def forward(self, maps):
        return F.conv3d(maps, self.weight - self.weight.mean(), self.bias, padding=1)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, maps):
        return self.function(maps)


KERNEL = torch.linspace(-1, 1, 9).view(3, 3, 1, 1, 1)
EDITS = {
    "same padding": lambda: nn.Conv3d(3, 3, 3, padding="same"),
    "reflected padding": lambda: nn.Conv3d(3, 3, 3, padding=1, padding_mode="reflect"),
    "dilated groups": lambda: nn.Conv3d(3, 3, 3, padding=2, dilation=2, groups=3),
    "keywords": lambda: Function(lambda maps: F.conv3d(maps, KERNEL, stride=2)),
    "float64": lambda: nn.Sequential(Function(torch.Tensor.double), nn.Conv3d(3, 3, 1).double()),
    "running statistics": lambda: nn.InstanceNorm3d(3, track_running_stats=True),
    "a norm over two samples": lambda: Function(
        lambda maps: F.instance_norm(torch.cat([maps, maps + 1])).chunk(2)[0]
    ),
}


def onednn_calls(monkeypatch, last_layer):
    """Check the predictor against the edited network, and count its oneDNN convolutions."""
    calls, convolve = [], torch.mkldnn_convolution
    monkeypatch.setattr(torch, "mkldnn_convolution", lambda *a: calls.append(1) or convolve(*a))
    network = Network(ModelConfig((16, 16, 16), 12, 3, prune_ratio=0, features=2), 1, 3)
    network.decoder.out = nn.Sequential(network.decoder.out, last_layer)
    performance, windows = Performance(torch.device("cpu")), torch.randn(2, 1, 16, 16, 16)
    expected = network.eval()(windows)
    actual = predictor(performance.place(network), performance)(windows)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    return len(calls)


@pytest.mark.parametrize("edit", EDITS)
def test_other_options_keep_their_result_while_known_layers_stay_fast(monkeypatch, edit):
    assert onednn_calls(monkeypatch, EDITS[edit]()) > 0


def test_a_convolution_subclass_turns_the_swap_off(monkeypatch):
    assert onednn_calls(monkeypatch, StandardisedConv(3, 3, 3)) == 0

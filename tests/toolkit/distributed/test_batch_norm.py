import copy

import torch
from timm.layers import BatchNormAct2d
from torch import nn

from tests.harness import in_processes
from toolkit.distributed import rank, synchronise_batch_norms


class Gated(nn.BatchNorm2d):
    def __init__(self, channels):
        super().__init__(channels)
        self.gate = nn.Parameter(torch.tensor(3.0))

    def forward(self, x):
        return self.gate * super().forward(x) + x


class ByHand(nn.BatchNorm2d):
    def forward(self, x):
        return x - x.mean(0)


def compare_subclasses():
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    x = torch.randn(4, 2, 3, 3)
    local = slice(2 * rank(), 2 * rank() + 2)
    plain = nn.Sequential(Gated(2), BatchNormAct2d(2, act_layer=nn.Tanh), nn.BatchNorm2d(2))
    synced = copy.deepcopy(plain)
    synchronise_batch_norms(synced)
    # A copy, as an EMA makes, must use its own statistics and weights.
    synced, original = copy.deepcopy(synced), synced
    torch.testing.assert_close(synced(x[local]), plain(x)[local])
    torch.testing.assert_close(synced.state_dict(), plain.state_dict())
    assert original[0].num_batches_tracked == 0

    unknown = ByHand(2)
    synchronise_batch_norms(unknown)
    return [torch.equal(unknown(x[local]), x[local] - x[local].mean(0)) for _ in range(2)]


def test_a_subclass_keeps_its_forward_and_an_unknown_one_is_named():
    outcome = in_processes(2, compare_subclasses).succeeded()
    assert outcome.values == [[True, True]] * 2
    assert outcome.output.count("ByHand does not call torch's batch_norm") == 1

import copy

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn

from tests.harness import in_processes
from toolkit import UserError
from toolkit.distributed import all_gather, rank, synchronise_batch_norms


class Gated(nn.BatchNorm2d):
    def __init__(self, channels):
        super().__init__(channels)
        self.gate = nn.Parameter(torch.tensor(3.0))

    def forward(self, x):
        return self.gate * super().forward(x) + x


class ByHand(nn.BatchNorm2d):
    def forward(self, x):
        return x - x.mean(0)


class Fixed(nn.BatchNorm2d):
    def forward(self, x):
        return x - self.running_mean[:, None, None]


class Functional(nn.Module):
    def forward(self, x):
        return nn.functional.batch_norm(x, None, None, training=True).tanh()


def compare_subclasses():
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    x = torch.randn(4, 2, 3, 3)
    local = slice(2 * rank(), 2 * rank() + 2)
    plain = nn.Sequential(Gated(2), BatchNormAct2d(2, act_layer=nn.Tanh), nn.BatchNorm2d(2))
    plain.extend([Fixed(2), Functional()])
    synced = copy.deepcopy(plain)
    synchronise_batch_norms(synced)
    # A copy, as an EMA makes, must use its own statistics and weights.
    synced, original = copy.deepcopy(synced), synced
    torch.testing.assert_close(synced(x[local]), plain(x)[local])
    torch.testing.assert_close(synced.state_dict(), plain.state_dict())
    assert original[0].num_batches_tracked == 0

    unknown = ByHand(2)
    synchronise_batch_norms(unknown)
    with pytest.raises(UserError, match="ByHand computes its own statistics"):
        unknown(x[local])


def test_a_subclass_keeps_its_forward_and_an_unknown_one_is_refused():
    in_processes(2, compare_subclasses).succeeded()


def penalised_step(network, x):
    """The gradients of a plain loss and then of a gradient penalty, and the running statistics."""
    results, x = [], x.clone().requires_grad_()
    for is_penalised in (False, True):
        loss = network(x).square().sum()
        if is_penalised:
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        gradients = torch.autograd.grad(loss, list(network.parameters()))
        results.append(torch.cat([gradient.flatten().cpu() for gradient in gradients]))
    return torch.stack(results), {key: value.cpu() for key, value in network.state_dict().items()}


def compare_derivatives(device):
    """On uneven shares of seven samples, with and without weights, in both layouts."""
    torch.distributed.init_process_group("nccl" if device == "cuda" else "gloo")
    if device == "cuda":
        torch.cuda.set_device(rank())
        torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
    x = 3 + torch.randn(7, 2, 3, 3)
    for layout in (torch.contiguous_format, torch.channels_last):
        plain = nn.Sequential(
            *(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.Tanh()),
            *(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4, affine=False), nn.Sigmoid()),
        )
        synced = copy.deepcopy(plain).to(device, memory_format=layout)
        synchronise_batch_norms(synced)
        share = x.tensor_split(2)[rank()].to(device, memory_format=layout)
        gradients, state = penalised_step(synced, share)
        actual = sum(all_gather(gradients)), state
        torch.testing.assert_close(actual, penalised_step(plain, x), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(2))])
def test_it_gives_the_whole_batchs_first_and_second_derivatives(device):
    in_processes(2, compare_derivatives, device).succeeded()

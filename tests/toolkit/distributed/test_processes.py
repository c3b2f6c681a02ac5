"""What several processes must compute as one would."""

import pytest
import torch
from accelerate import PartialState
from torch import nn

from tests.harness import in_processes
from toolkit import Evaluation, Means, distributed
from toolkit.distributed.batch_norm import synchronise_batch_norms


def penalised_gradients():
    """Uneven shares of seven samples, through a batch norm and a gradient penalty."""
    PartialState(cpu=True)
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.Tanh()).double()
    inputs = (100 + torch.randn(7, 2, 3, 3).double()).tensor_split(distributed.world_size())[
        distributed.rank()
    ]
    if distributed.world_size() > 1:
        synchronise_batch_norms(network)
    outputs = network(inputs.requires_grad_())
    (slope,) = torch.autograd.grad(outputs.sum(), inputs, create_graph=True)
    (outputs.square().sum() + slope.square().sum()).backward()
    gradient = torch.cat([one.grad.flatten() for one in network.parameters()])
    return sum(distributed.all_gather(gradient)), network.state_dict()


def test_synchronised_batch_norm_equals_torchs_on_the_whole_batch():
    (expected,) = in_processes(1, penalised_gradients).succeeded().values
    for actual in in_processes(3, penalised_gradients).succeeded().values:
        torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


def merged_metrics():
    PartialState(cpu=True)
    means = Means()
    shares = [
        {2: {"score": 4.0, "n": 2}, 0: {"score": torch.tensor(1.0), "n": 1}},
        {1: {"score": float("nan"), "n": 5}},
        {},
    ]
    records = shares[distributed.rank()]
    if distributed.rank() < 2:
        means.add({"loss": 1 + 4 * distributed.rank()}, count=3 - 2 * distributed.rank())
    return means.merged(), Evaluation.gather(records, weight="n")


def test_means_are_weighted_by_count_even_with_an_idle_process():
    for means, evaluation in in_processes(3, merged_metrics).succeeded().values:
        assert means == pytest.approx({"loss": 2})
        assert evaluation.means == {"score": 3, "num_tasks_evaled": 3}
        assert [task["score"] for task in evaluation.tasks] == [1, None, 4]


def record_different_steps():
    from toolkit import Run, RunConfig

    with Run(RunConfig(path="run", batch_size=2)) as run:
        run.clock.tick(distributed.rank())
        run.record_test(Evaluation([]))


def test_processes_that_tested_different_checkpoints_are_caught():
    assert (
        "the processes tested different checkpoints"
        in in_processes(2, record_different_steps).output
    )

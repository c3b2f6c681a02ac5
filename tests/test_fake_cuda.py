"""Every recipe's real update on fake CUDA tensors, to find a stray CPU tensor or a host read."""

import importlib
import os

import pytest
import torch

from recipes.inpainting.networks import optimizations
from recipes.rl.data.collector import Collector
from recipes.rl.networks.actor_critic import ActorCritic
from recipes.workloads import RECIPES
from tests.fake_cuda import FakeCuda
from tests.harness import in_processes
from tests.test_speed_test import SMALL
from toolkit import Run, load_config
from toolkit.config import parse_flags

pytestmark = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="a CPU build of torch")


def pretend_to_have_a_gpu():
    del os.environ["ACCELERATE_USE_CPU"]
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cuda:0"
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False
    torch.cuda.is_bf16_supported = lambda *_, **__: True
    move = torch.nn.Module.to

    def move_once(module, *arguments, **options):  # A fake parameter cannot be replaced by itself.
        tensors = [*module.parameters(), *module.buffers()]
        is_there = all(tensor.is_cuda for tensor in tensors)
        return module if is_there else move(module, *arguments, **options)

    torch.nn.Module.to = move_once
    # These two need values: the proof of a fast form, and acting in an environment.
    optimizations._matches = lambda *_: True
    collect = Collector.collect

    def collect_on_the_cpu(collector, _, step):
        config = collector.config
        experience = collect(collector, ActorCritic(config.spaces, config.network), step)
        experience.rollout = experience.rollout.map(lambda tensor: tensor.to("cuda:0"))
        return experience

    Collector.collect = collect_on_the_cpu


def update_on_fake_cuda(name):
    pretend_to_have_a_gpu()
    recipe = importlib.import_module(f"recipes.workloads.{name}")
    settings = {"precision": "bf16", "compile": False, "graphs": False}
    run = Run(
        load_config(recipe.Config, **parse_flags(recipe.Config, SMALL[name].split()), **settings)
    )
    with FakeCuda() as cuda:
        workload = recipe.training(run, 2)
        cuda.operations.clear()
        losses = workload.step()
    stepped = [len(optimizer.state) > 0 for optimizer in workload.optimizers]
    return {str(loss.device) for loss in losses.values()}, all(stepped), len(cuda.operations)


@pytest.mark.parametrize("name", RECIPES)
def test_the_update_stays_on_the_device(name):
    (devices, has_stepped, operations), *_ = (
        in_processes(1, update_on_fake_cuda, name).succeeded().values
    )
    assert devices == {"cuda:0"}
    assert has_stepped
    assert operations > 50


def faults_found():
    found = []
    for fault in (
        lambda x: x + torch.ones(2),
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
    ):
        with FakeCuda():
            x = torch.ones(2).to("cuda:0") * 2
            with pytest.raises((RuntimeError, AssertionError)) as caught:
                fault(x)
        found.append(caught.typename)
    return found


def test_a_stray_tensor_and_each_kind_of_host_read_are_found():
    assert len(in_processes(1, faults_found).succeeded().values[0]) == 4

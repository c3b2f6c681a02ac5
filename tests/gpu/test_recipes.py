"""The recipes on real GPUs. Each run has a process of its own, since this one has them hidden."""

import math
from pathlib import Path

import pytest
import torch

from tests import tiny_recipes
from tests.harness import Fault, assert_same_weights, in_processes, metrics

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
each_recipe = pytest.mark.parametrize("name", tiny_recipes.NAMES)


def train_and_count(name, settings, fault):
    """Returns how many CUDA graphs were captured, and how often they were replayed."""
    counts, graph = {"capture_begin": 0, "replay": 0}, torch.cuda.CUDAGraph

    def count_calls(method):
        real = getattr(graph, method)

        def counted(*arguments, **options):
            counts[method] += 1
            return real(*arguments, **options)

        setattr(graph, method, counted)

    for method in counts:
        count_calls(method)
    if fault:
        fault.arm()
    tiny_recipes.train(name, settings)
    assert torch.cuda.max_memory_allocated() > 0
    return counts["capture_begin"], counts["replay"]


def train(name, settings, path, processes=1, **changes):
    settings = settings | changes | {"path": path}
    outcome = in_processes(processes, train_and_count, name, settings, None).succeeded()
    assert not Path(path, "fallbacks.json").exists(), outcome.output
    assert "has no CUDA graph" not in outcome.output
    return outcome.values[0]


def assert_close_losses(run, other, tolerance):
    expected = [pytest.approx(row, rel=tolerance, abs=1e-3) for row in metrics(other)]
    assert metrics(run) == expected


@each_recipe
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.02), ("bf16", 0.1)])
def test_the_compiled_and_replayed_step_follows_the_plain_one(name, precision, tolerance):
    settings = tiny_recipes.settings_of(name) | {"steps": 6, "schedule.lr": 1e-5}
    assert train(name, settings, "plain", plain=True) == (0, 0)
    _, replays = train(name, settings, "fast", compile=True, precision=precision)
    assert replays >= 3
    assert_close_losses("fast", "plain", tolerance)


def test_a_policy_learns_on_the_gpu_as_it_does_plain():
    settings = {"config": "cartpole", "steps": 256, "log_every": 1, "validate_every": 0, "tasks": 1}
    train("policy", settings, "plain", plain=True)
    train("policy", settings, "fast", precision="fp32")
    assert_close_losses("fast", "plain", 0.02)


@each_recipe
def test_a_deterministic_run_resumes_to_the_same_bits(name):
    settings = tiny_recipes.settings_of(name) | {
        "steps": 10,
        "save_every": 1,
        "deterministic": True,
    }
    train(name, settings, "straight")
    killed = in_processes(1, train_and_count, name, settings | {"path": "resumed"}, Fault(step=6))
    assert killed.codes == [-9], killed.output
    train(name, settings, "resumed")
    assert_same_weights("resumed", "straight")


@pytest.mark.parametrize("name", ["tracker", "segmentation"])
def test_forty_validations_share_their_graphs_and_leave_training_alone(name):
    settings = tiny_recipes.settings_of(name) | {"steps": 40, "deterministic": True}
    train(name, settings, "unvalidated")
    captures, _ = train(name, settings, "validated", validate_every=1)
    assert 2 <= captures <= 4
    assert_same_weights("validated", "unvalidated")


@each_recipe
def test_fp16_trains(name):
    settings = tiny_recipes.settings_of(name) | {"steps": 12}
    train(name, settings, "fp32", precision="fp32")
    train(name, settings, "fp16", precision="fp16")
    assert metrics("fp16")[0] == pytest.approx(metrics("fp32")[0], rel=0.05, abs=1e-3)
    assert all(map(math.isfinite, metrics("fp16")[-1].values()))


@pytest.mark.gpu(2)
@each_recipe
@pytest.mark.parametrize("compiles", [False, True])
def test_two_gpus_follow_one(name, compiles):
    settings = tiny_recipes.settings_of(name) | {
        "steps": 4,
        "precision": "fp32",
        "schedule.lr": 1e-5,
    }
    train(name, settings, "one", plain=True)
    train(name, settings, "two", processes=2, compile=compiles)
    assert_close_losses("two", "one", 0.02)

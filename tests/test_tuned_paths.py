"""Each recipe's tuned path computes what its plain one does."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests import tiny_recipes
from tests.harness import assert_same_weights, in_processes, metrics
from tests.recorded_graphs import RecordedGraph, imitate_graphs


def gradients_of_a_run(name, settings, backend):
    """Those of every update. The weights stand still, so that rounding cannot grow."""
    torch.compile = partial(torch.compile, backend=backend)
    seen = []

    def keep(optimizer, *_):
        parameters = (one for group in optimizer.param_groups for one in group["params"])
        seen.append(torch.cat([one.grad.flatten() for one in parameters if one.grad is not None]))

    register_optimizer_step_pre_hook(keep)
    still = {"schedule.lr": 0, **({"discriminator_lr": 0} if name == "ftr" else {})}
    tiny_recipes.train(name, {**settings, **still, "steps": 2})
    return seen, torch._dynamo.utils.counters["stats"]["unique_graphs"]


def assert_matches_plain(name, count, backend, **changes):
    settings = tiny_recipes.settings_of(name) | changes
    plain, tuned = (
        in_processes(processes, gradients_of_a_run, name, settings | own, backend).succeeded()
        for processes, own in (
            (1, {"path": "plain", "plain": True}),
            (count, {"path": "tuned", "compile": True}),
        )
    )
    (expected, plain_graphs), (actual, graphs) = plain.values[0], tuned.values[0]
    assert not Path("tuned/fallbacks.json").exists()
    assert graphs > 1  # One is the trial of the compiler.
    assert not plain_graphs
    for gradient, wanted in zip(actual, expected, strict=True):
        # Channels-last batch norm rounds otherwise, which tips a few ReLUs of so small a network.
        assert (gradient - wanted).norm() < 1e-2 * wanted.norm()
    assert metrics("tuned") == [pytest.approx(row, rel=1e-3) for row in metrics("plain")]


@pytest.mark.parametrize("name", tiny_recipes.NAMES)
@pytest.mark.slow
def test_traced_on_two_processes_it_has_the_plain_losses_and_gradients(name):
    # Without the code generator, which would take minutes for each.
    assert_matches_plain(name, 2, "eager")


def test_traced_on_one_process_with_the_written_out_penalty():
    assert_matches_plain("ftr", 1, "eager", lama=True)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.slow
def test_with_generated_code():
    assert_matches_plain("ssu", 1, "inductor")


@pytest.mark.parametrize("name", tiny_recipes.NAMES)
def test_replayed_steps_give_the_bits_of_a_run_that_resumed_without_them(name, monkeypatch):
    imitate_graphs(monkeypatch)
    settings = tiny_recipes.settings_of(name) | {"schedule_steps": 6, "schedule.warmup": 9}
    settings["precision"] = "bf16"  # As on a GPU.
    for steps in (3, 6):
        tiny_recipes.train(name, settings | {"path": "resumed", "steps": steps})
    while_testing = RecordedGraph.replays / 2
    tiny_recipes.train(name, settings | {"path": "replayed", "steps": 6})
    assert RecordedGraph.replays == 3 * while_testing + 3
    assert_same_weights("replayed", "resumed")
    assert metrics("replayed") == metrics("resumed")


@pytest.mark.parametrize("name", ["tracker", "segmentation", "ftr"])
def test_checkpoints_move_between_the_paths(name):
    settings = tiny_recipes.settings_of(name) | {"schedule_steps": 3}
    tiny_recipes.train(name, settings | {"path": "plain", "steps": 3, "plain": True})
    for steps in (1, 2, 3):
        tiny_recipes.train(name, settings | {"path": "mixed", "steps": steps, "plain": steps == 2})
    assert metrics("mixed") == [pytest.approx(row, rel=0.02) for row in metrics("plain")]

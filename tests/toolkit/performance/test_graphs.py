"""When a step is replayed, and when it steps aside. CUDA's graphs are imitated on the CPU."""

import json
import random
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from timm.utils import AverageMeter
from torch import nn

from tests.harness import assert_same_weights
from tests.recorded_graphs import RecordedGraph, imitate_graphs
from toolkit import Clock, Run, RunConfig, UserError, set_learning_rate, step_optimizer
from toolkit.performance import Performance

CPU = torch.device("cpu")


def test_a_graph_is_kept_for_each_shape_and_value(monkeypatch):
    imitate_graphs(monkeypatch)
    scaled = Performance(CPU).graph(lambda batch, factor: batch["x"] * factor)
    results = [
        (scaled({"x": torch.full((length,), float(number))}, factor), [number * factor] * length)
        for number in range(6)
        for length, factor in ((1, 2), (2, 2), (2, 3), (4, 1))
    ]
    assert all(result.tolist() == expected for result, expected in results)
    assert RecordedGraph.replays == 3 * 3


def test_a_step_that_waits_for_the_device_is_named_and_not_captured(monkeypatch, capsys):
    imitate_graphs(monkeypatch)

    def step(x):
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        return x.item()

    graphed = Performance(CPU).graph(step)
    with warnings.catch_warnings(action="ignore"):
        assert [graphed(torch.tensor(number)) for number in range(6)] == [*range(6)]
    assert capsys.readouterr().err.count("test_graphs.py") == 1


def test_no_two_live_graphs_share_a_stream(monkeypatch):
    imitate_graphs(monkeypatch)
    training = Performance(CPU).graph(torch.neg)
    assert all(Performance(CPU).graph(torch.abs)._stream is not training._stream for _ in range(70))
    crowd = [Performance(CPU).graph(torch.abs) for _ in range(40)]
    streams = [graphed._stream for graphed in (training, *crowd) if graphed._stream]
    assert len(streams) == len(set(streams)) == 32
    assert [crowd[-1](torch.tensor(-2.0)).item() for _ in range(6)] == [2] * 6


WEIGHT = 1.0


class Weighted(nn.Module):
    weight = 1.0

    def forward(self, x):
        return x * self.weight


def dependent_steps():
    """By kind: a step that depends on Python state, and a function that changes that state."""
    weight, tensor, weights, clock = 1.0, torch.ones(()), {"l1": 1.0}, Clock()
    run, module = SimpleNamespace(clock=Clock()), nn.Sequential(Weighted())

    meter, options = AverageMeter(), SimpleNamespace(gain=1.0)

    def rebind():
        nonlocal weight, tensor
        weight, tensor = 2.0, torch.tensor(2.0)

    return {
        "weight": (lambda x: x * weight, rebind),
        "tensor": (lambda x: x * tensor, rebind),
        "WEIGHT": (lambda x: x * WEIGHT, lambda: globals().update(WEIGHT=WEIGHT + 1)),
        "weights[l1]": (lambda x: x * weights["l1"], lambda: weights.update(l1=2.0)),
        "clock.": (lambda x: x * (1 + clock.every(1)), clock.tick),
        "run.clock.": (lambda x: x * (1 + run.clock.step), run.clock.tick),
        "meter.": (lambda x: x * (1 + vars(meter)["count"]), lambda: meter.update(1.0)),
        "options.gain": (
            lambda x: x * getattr(options, "gain", 1),
            lambda: vars(options).update(gain=2),
        ),
        "Weighted.weight": (module, lambda: setattr(Weighted, "weight", Weighted.weight + 1)),
    }


@pytest.mark.parametrize("kind", dependent_steps())
def test_python_state_that_changes_long_after_the_capture_is_noticed(kind, monkeypatch, capsys):
    imitate_graphs(monkeypatch)
    step, change = dependent_steps()[kind]
    graphed, x = Performance(CPU).graph(step), torch.ones(2)
    before = [graphed(x) for _ in range(6)][-1]
    change()
    assert graphed(x).tolist() == graphed(x).tolist() == step(x).tolist() != before.tolist()
    assert RecordedGraph.replays == 3
    assert capsys.readouterr().err.count(f"no CUDA graph: {kind}") == 1


@pytest.mark.parametrize("draw", [random.random, np.random.rand, np.random.default_rng(0).random])
def test_a_number_drawn_on_the_host_is_not_frozen(draw, monkeypatch):
    imitate_graphs(monkeypatch)
    graphed = Performance(CPU).graph(lambda x: x * draw())
    assert len({graphed(torch.ones(())).item() for _ in range(8)}) == 8
    assert RecordedGraph.replays == 0


def test_a_number_that_changes_with_each_call_is_named(monkeypatch, capsys):
    imitate_graphs(monkeypatch)
    graphed = Performance(CPU).graph(torch.mul)
    assert [graphed(torch.ones(()), number).item() for number in range(60)] == [*range(60)]
    assert capsys.readouterr().err.count("Pass numbers as tensors") == 1


def train(path, steps=7, **settings):
    config = RunConfig(path=path, steps=steps, schedule_steps=7, save_every=1, **settings)
    with Run(config) as run:
        model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
        model, optimizer = run.prepare(model, torch.optim.AdamW(model.parameters()))
        clock = run.resume(model=model, optimizer=optimizer)

        def update(batch):
            loss = model(batch).square().mean()
            run.accelerator.backward(loss)
            step_optimizer(optimizer, run.accelerator)
            return {"loss": loss.detach()}

        step = run.performance.graph(update, optimizer)
        for batch in run.batches(list(torch.arange(48.0).view(16, 3).sin())):
            set_learning_rate(optimizer, 2.0 ** -(5 + clock.step))
            losses = step(batch)
            clock.tick()
            run.log(losses)
            run.save_if_due()


def test_the_check_leaves_no_trace_and_graphs_can_be_turned_off(monkeypatch):
    imitate_graphs(monkeypatch)
    train("eager", graphs=False)
    assert RecordedGraph.replays == 0
    train("replayed")
    assert RecordedGraph.replays == 4
    assert_same_weights("replayed", "eager")


class BreaksOff(RecordedGraph):
    def __torch_dispatch__(self, func, *arguments, **options):
        if "adam" in func.__name__:
            raise RuntimeError("operation not permitted when stream is capturing\nmore")
        return super().__torch_dispatch__(func, *arguments, **options)


class StepsTwice(RecordedGraph):
    def replay(self):
        super().replay()
        super().replay()


@pytest.mark.parametrize(
    ("graph", "reason"), [(BreaksOff, "not permitted"), (StepsTwice, "from the eager one")]
)
def test_a_bad_capture_steps_aside_as_if_nothing_had_happened(graph, reason, monkeypatch, capsys):
    cuda = imitate_graphs(monkeypatch, graph)
    train("eager", graphs=False)
    train("run", steps=5)
    assert capsys.readouterr().err.count("going on without CUDA graphs") == 1
    assert reason in json.loads(Path("run/fallbacks.json").read_text())["CUDA graphs"]
    cuda.CUDAGraph = None
    train("run", steps=7)
    assert "Delete run/fallbacks.json to try again" in capsys.readouterr().err
    assert_same_weights("run", "eager")


def test_where_cuda_is_left_unusable_the_same_command_goes_on_without_graphs(monkeypatch):
    cuda = imitate_graphs(monkeypatch, BreaksOff)
    cuda.synchronize.side_effect = RuntimeError("CUDA error")
    with pytest.raises(UserError, match="Run the same command to go on without graphs"):
        train("run")
    train("run")
    train("eager", graphs=False)
    assert_same_weights("run", "eager")


def test_a_scheduler_inside_the_step_is_not_frozen(monkeypatch, capsys):
    imitate_graphs(monkeypatch)
    weight = nn.Parameter(torch.ones(()))
    optimizer = torch.optim.Adam([weight], 1.0, fused=True)
    # The rate changes only long after a capture would have been made.
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5 ** (step // 6))

    def update():
        weight.square().backward()
        optimizer.step()
        scheduler.step()

    step = Performance(CPU).graph(update, optimizer)
    for _ in range(12):
        step()
    assert (optimizer.param_groups[0]["lr"], RecordedGraph.replays) == (0.25, 0)
    assert capsys.readouterr().err.count("Step the scheduler outside it") == 1


@pytest.mark.parametrize("kind", [torch.optim.RMSprop, torch.optim.NAdam, torch.optim.RAdam])
def test_resumed_step_counts_and_added_groups_move_to_the_device(kind, monkeypatch):
    imitate_graphs(monkeypatch)
    trained, resumed = nn.Linear(1, 1), nn.Linear(1, 1, device="meta")
    saved, optimizer = kind([trained.weight]), kind([resumed.weight])
    trained(torch.ones(1)).backward()
    saved.step()
    optimizer.load_state_dict(saved.state_dict())
    assert optimizer.state[resumed.weight]["step"].is_cpu
    step = Performance(CPU).graph(lambda: None, optimizer)
    step()
    assert all(value.is_meta for value in optimizer.state[resumed.weight].values())
    optimizer.add_param_group({"params": [resumed.bias]})
    step()
    assert all(group["capturable"] and group["lr"].is_meta for group in optimizer.param_groups)

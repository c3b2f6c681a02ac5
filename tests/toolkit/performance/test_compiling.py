"""Compiled regions prove themselves or step aside, under backends with known faults."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.harness import assert_same_weights, in_processes
from toolkit import Run, RunConfig, distributed, step_optimizer
from toolkit.performance import Performance, compiling

CALLS = []
COMPILE = torch.compile


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), norm(3), nn.Dropout(0.2))

    def forward(self, x):
        return self.layers(x).tanh()


def backend(fault, graph, inputs):
    is_block = len(inputs) > 1  # Not the trial of the compiler itself.
    if fault == "has no compiler" or (fault == "raises" and is_block):
        raise RuntimeError("no kernel image\nand pages more")

    def run(*arguments):
        CALLS.append(is_block)
        output, *others = graph(*arguments)
        if fault == "gives wrong outputs":
            output = output * 1.01
        if fault == "gives wrong gradients":
            output = output + (output - output.detach()) * 0.01
        if fault == "gives NaN":
            output = output * torch.nan
        return output, *others

    return run


def use_backend(fault):
    torch._dynamo.reset()
    compiling.compiler_problem.cache_clear()
    CALLS.clear()
    torch.compile = partial(COMPILE, backend=partial(backend, fault))


@pytest.fixture(autouse=True)
def real_compiler_afterwards():
    yield
    torch.compile = COMPILE
    torch._dynamo.reset()
    compiling.compiler_problem.cache_clear()


def train(path, fault=None, steps=3, compile=True, norm=nn.BatchNorm1d):
    use_backend(fault)
    with Run(
        RunConfig(path=path, steps=steps, schedule_steps=3, compile=compile, threads=1)
    ) as run:
        model = nn.Sequential(Block(norm), Block(norm))
        run.performance.compile_regions(model, Block)
        model, optimizer = run.prepare(model, torch.optim.AdamW(model.parameters()))
        clock = run.resume(model=model, optimizer=optimizer)
        for batch in run.batches(list(torch.arange(48.0).view(16, 3).sin())):
            run.accelerator.backward(model(batch).square().mean())
            step_optimizer(optimizer, run.accelerator)
            clock.tick()
            run.save_if_due()
    return sum(CALLS)


def test_a_sound_backend_is_used_and_its_trial_leaves_no_trace(capsys):
    train("eager", compile=False)
    assert train("compiled") == 2 * (1 + 3)
    assert_same_weights("compiled", "eager")
    assert "without" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("has no compiler", "does not work here (RuntimeError: no kernel image)"),
        ("raises", "Block.forward failed its check (RuntimeError: no kernel image)"),
        ("gives wrong outputs", "its output 0 is 1.00% from the eager one"),
        ("gives wrong gradients", "its gradient is 1.00% from the eager one"),
        ("gives NaN", "its output 0 is inf%"),
    ],
)
def test_a_faulty_backend_steps_aside_and_a_resume_keeps_that(fault, reason, capsys):
    train("eager", compile=False)
    train("run", fault, steps=2)
    warning = capsys.readouterr().err
    assert warning.count("going on without compilation") == warning.count(reason) == 1
    assert train("run") == 0
    assert_same_weights("run", "eager")


def train_with_one_faulty_process():
    calls = {}
    for name, norm in (("synced", nn.BatchNorm1d), ("local", nn.LayerNorm)):
        train(f"{name}-eager", compile=False, norm=norm)
        for fault in ("has no compiler", "raises", "gives wrong outputs"):
            path = f"{name}-{fault}"
            calls[path] = train(path, fault if distributed.rank() else None, norm=norm)
    return calls


@pytest.mark.slow
def test_a_fault_on_one_process_turns_compilation_off_on_all():
    outcome = in_processes(2, train_with_one_faulty_process, timeout=200).succeeded()
    assert outcome.output.count("going on without compilation") == len(outcome.values[0])
    for path, calls in outcome.values[0].items():
        assert calls <= 2 * (1 + 1), "the sound process went on compiled after the first step"
        assert list(json.loads(Path(path, "fallbacks.json").read_text())) == ["compilation"]
        assert_same_weights(path, f"{path.partition('-')[0]}-eager")


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_region_under_activation_checkpointing_gives_the_eager_gradients(use_reentrant):
    use_backend(None)
    block, x = Block(nn.LayerNorm), torch.randn(4, 3, requires_grad=True)
    gradients = []
    for compiles in (False, True):
        Performance(torch.device("cpu"), compiles=compiles).compile_regions(block, Block)
        torch.manual_seed(0)
        checkpoint(block, x, use_reentrant=use_reentrant).sum().backward()
        gradients.append([parameter.grad for parameter in block.parameters()])
        block.zero_grad()
    assert any(CALLS)
    torch.testing.assert_close(*gradients)


def test_a_compiled_function_that_updates_runs_once_a_call():
    use_backend(None)
    weight = nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([weight], lr=1, momentum=0.5)

    def update():
        weight.grad = torch.ones(())
        optimizer.step()

    Performance(torch.device("cpu"), compiles=True).compile(update)()
    assert (weight.item(), optimizer.state[weight]["momentum_buffer"].item()) == (0, 1)

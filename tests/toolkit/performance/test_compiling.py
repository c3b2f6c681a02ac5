"""Compiled regions are used where they compile, and run eagerly where they do not."""

from functools import partial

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
        return graph(*arguments)

    return run


def use_backend(fault):
    torch._dynamo.reset()
    compiling.compiler_works.cache_clear()
    CALLS.clear()
    torch.compile = partial(COMPILE, backend=partial(backend, fault))


@pytest.fixture(autouse=True)
def real_compiler_afterwards():
    yield
    torch.compile = COMPILE
    torch._dynamo.reset()
    compiling.compiler_works.cache_clear()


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


def test_a_sound_backend_is_used_and_changes_no_global_setting(capsys):
    train("eager", compile=False)
    assert train("compiled") == 2 * 3
    assert not torch._dynamo.config.suppress_errors
    assert_same_weights("compiled", "eager")
    assert "without" not in capsys.readouterr().err


@pytest.mark.parametrize("fault", ["has no compiler", "raises"])
def test_code_that_fails_to_compile_runs_eagerly(fault, capsys):
    train("eager", compile=False)
    assert train("run", fault) == 0
    assert_same_weights("run", "eager")
    warnings = capsys.readouterr().err.count("does not work here (RuntimeError: no kernel image)")
    assert warnings == (fault == "has no compiler")


def train_with_one_faulty_process():
    train("eager", compile=False)
    return train("mixed", "raises" if distributed.rank() else None)


@pytest.mark.slow
def test_a_compiled_and_an_eager_process_share_their_batch_norms():
    outcome = in_processes(2, train_with_one_faulty_process, timeout=200).succeeded()
    assert [calls > 0 for calls in outcome.values] == [True, False]
    assert_same_weights("mixed", "eager")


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

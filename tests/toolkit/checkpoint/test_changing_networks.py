"""Networks, optimisers and schedules that change as they train resume exactly."""

import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim import lr_scheduler

from tests.harness import Trap, in_processes
from toolkit import (
    EMA,
    Clock,
    Run,
    RunConfig,
    UserError,
    load_checkpoint,
    save_checkpoint,
    step_optimizer,
)
from toolkit.checkpoint import read_weights_file
from toolkit.checkpoint.weights import to_safetensors
from toolkit.distributed import rank
from toolkit.distributed.preparing import follow_freezing

POINTS = list(torch.arange(96.0).view(24, 4).sin())


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1))


def frozen_first():
    model = mlp()
    model[0].requires_grad_(False)
    return model


def train(path, steps, build=mlp, change=None, trains_all=True):
    """Call `change` after the first step. Returns the state of the model and of its EMA."""
    with Run(RunConfig(path=path, steps=steps, schedule_steps=5, batch_size=12)) as run:
        network = run.performance.place(build())
        trained = [one for one in network.parameters() if trains_all or one.requires_grad]
        model, optimizer = run.prepare(network, torch.optim.AdamW(trained, 0.05))
        ema = EMA(model, 0.9)
        clock = run.resume(model=model, optimizer=optimizer, ema=ema)
        for x in run.batches(POINTS):
            if change and clock.step == 1:
                change(network, optimizer)
            run.accelerator.backward((model(x) - x[:, :1]).square().mean())
            step_optimizer(optimizer, run.accelerator)
            ema.update(model, clock.step)
            clock.tick()
            run.save_if_due()
    return network.state_dict(), ema.module.state_dict()


def thaw(model, optimizer):
    model[0].requires_grad_(True)


def freeze(model, optimizer):
    model[:2].requires_grad_(False).eval()


def add_group(model, optimizer):
    optimizer.add_param_group({"params": model[0].requires_grad_(True).parameters(), "lr": 0.01})


def extend_group(model, optimizer):
    optimizer.param_groups[0]["params"] += model[0].requires_grad_(True).parameters()


class Centred(nn.Linear):
    def __init__(self, initial):
        super().__init__(4, 1)
        self.register_buffer("first", initial)

    def forward(self, x):
        if self.first is None or self.first.shape != (4,):
            self.first = x[0].clone()
        return super().forward(x - self.first)


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1 + rank()
        return super().forward(x) / self.calls

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def lazy():
    images = [nn.Unflatten(1, (1, 2, 2)), nn.LazyConv2d(3, 1), nn.Flatten()]
    return nn.Sequential(*images, nn.LazyBatchNorm1d(), nn.LazyLinear(1))


def quantised():
    from torch.ao import quantization

    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 1))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


def hooked():
    model = mlp()
    nn.utils.weight_norm(model[0])
    prune.l1_unstructured(model[3], "weight", 0.5)
    return model


LOOPS = {
    "thawed": {"build": frozen_first, "change": thaw},
    "frozen": {"change": freeze},
    "new group": {"build": frozen_first, "change": add_group, "trains_all": False},
    "longer group": {"build": frozen_first, "change": extend_group, "trains_all": False},
    "no buffer yet": {"build": lambda: Centred(None)},
    "placeholder buffer": {"build": lambda: Centred(torch.zeros(1))},
    "quantised": {"build": quantised},
    "lazy": {"build": lazy},
    "extra state": {"build": partial(Counting, 4, 1)},
    "weight norm and pruning": {"build": hooked},
}


def resume_twice(name):
    with warnings.catch_warnings(action="ignore"):  # torch deprecates some of these.
        straight = train(f"straight {name}", 5, **LOOPS[name])
        *_, resumed = (train(name, steps, **LOOPS[name]) for steps in (3, 4, 5))
    torch.testing.assert_close(resumed, straight, rtol=0, atol=0)
    return resumed


@pytest.mark.parametrize("name", LOOPS)
def test_it_resumes_exactly(name):
    resume_twice(name)


def test_a_network_that_ddp_never_wrapped_may_not_be_thawed():
    model = nn.Linear(1, 1).requires_grad_(False)
    follow_freezing(model, SimpleNamespace(num_processes=2))
    model(torch.ones(1))
    with pytest.raises(UserError, match=r"Freeze it after run\.prepare"):
        model.requires_grad_(True)(torch.ones(1))


def on_several_processes():
    return {name: resume_twice(name)[0] for name in ("thawed", "new group", "extra state")}


@pytest.mark.slow
def test_processes_share_a_thawed_layers_gradients_and_keep_their_own_extra_state():
    first, _, third = in_processes(3, on_several_processes).succeeded().values
    for name in ("thawed", "new group"):
        torch.testing.assert_close(first[name], third[name], rtol=0, atol=0)
        alone = train(f"alone {name}", 5, **LOOPS[name])[0]
        torch.testing.assert_close(first[name]["0.weight"], alone["0.weight"], rtol=0, atol=1e-4)
    assert [one["extra state"]["_extra_state"]["calls"] for one in (first, third)] == [5, 15]
    with pytest.raises(UserError, match="_extra_state differs between the 3 processes"):
        train("extra state", 6, **LOOPS["extra state"])


def test_an_edit_to_the_set_up_has_its_effect_or_is_refused():
    before = train("run", 2)[0]
    with pytest.raises(UserError, match=r"groups of \[6\] parameters, and now has \[4\]"):
        train("run", 3, frozen_first, trains_all=False)
    assert train("run", 3, frozen_first)[0]["0.weight"].equal(before["0.weight"])


def test_a_save_in_a_validation_does_not_resume_in_eval_mode():
    for _ in range(2):
        with Run(RunConfig(path="run")) as run:
            run.resume(model=(model := mlp()))
            assert model.training
            model.eval()
            run.save()


def test_a_checkpoint_without_a_run_restores_what_was_thawed_and_what_never_ran():
    def build():
        model = frozen_first().append(nn.LazyLinear(1))
        return {"model": model, "optimizer": torch.optim.SGD(model[1:].parameters())}

    add_group(**(saved := build()))
    load_checkpoint(save_checkpoint("saves", Clock(), **saved), Clock(), **(loaded := build()))
    assert loaded["model"][0].weight.requires_grad
    assert loaded["optimizer"].param_groups[1]["params"][0] is loaded["model"][0].weight


def test_extra_state_in_a_weights_file_is_never_run(tmp_path):
    (path := tmp_path / "model.safetensors").write_bytes(to_safetensors({"state": Trap()}, None))
    with pytest.raises(UserError, match="only running code"):
        read_weights_file(path)
    assert not (tmp_path / "sprung").exists()


def test_an_ema_follows_pruning_and_keeps_its_averages():
    model = Counting(2, 1)
    ema, before = EMA(model, 0.5), model.weight.detach().clone()
    model.weight.data += 1
    prune.l1_unstructured(model, "weight", 1)
    model.calls = 3
    ema.update(model, 1000)
    torch.testing.assert_close(ema.module.weight_orig, before + 0.5)
    assert ema.module.weight_mask.equal(model.weight_mask) and ema.module.calls == 3


def warm_cosine(optimizer, length):
    phases = [
        lr_scheduler.LinearLR(optimizer, total_iters=2),
        lr_scheduler.CosineAnnealingLR(optimizer, length - 2),
    ]
    return lr_scheduler.SequentialLR(optimizer, phases, [2])


def as_in_transformers(optimizer, length):
    def factor(step, *, num_training_steps):
        return (1 - step / num_training_steps) ** 2

    return lr_scheduler.LambdaLR(optimizer, partial(factor, num_training_steps=length))


def one_cycle(optimizer, length):
    return lr_scheduler.OneCycleLR(optimizer, 1.0, length, anneal_strategy="linear")


def rates(path, steps, schedule, length=None):
    seen = []
    with Run(RunConfig(path=path, steps=steps, schedule_steps=length)) as run:
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        optimizer, scheduler = run.prepare(optimizer, schedule(optimizer, run.schedule_steps))
        run.resume(model=model, optimizer=optimizer)
        while not run.finished:
            seen.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            scheduler.step()
            run.clock.tick()
            run.save_if_due()
    return seen


@pytest.mark.parametrize(
    "schedule", [one_cycle, lr_scheduler.CosineAnnealingLR, warm_cosine, as_in_transformers]
)
def test_a_schedule_keeps_its_last_rate_when_steps_are_raised(schedule):
    raised = rates("run", 6, schedule) + rates("run", 9, schedule)
    assert raised == rates("straight", 9, schedule, 6)
    assert 0 <= raised[6] == raised[7] == raised[8] < 1e-4


@pytest.mark.parametrize("schedule", [one_cycle, lr_scheduler.CosineAnnealingLR, warm_cosine])
def test_a_longer_schedule_takes_effect(schedule):
    rates("run", 6, schedule)
    assert rates("run", 9, schedule, 9) == rates("straight", 9, schedule)[6:]


def test_a_short_cosine_goes_on_cycling():
    seen = rates("run", 8, lambda optimizer, _: lr_scheduler.CosineAnnealingLR(optimizer, 2))
    assert seen == pytest.approx([1, 0.5, 0, 0.5] * 2)

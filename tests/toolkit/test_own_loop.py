"""Ordinary PyTorch habits in a user's loop work, or stop with the fix."""

import random
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate

from examples import regression
from tests.harness import assert_same_weights, final_weights, in_processes, metrics, results
from toolkit import (
    PerProcess,
    Run,
    RunConfig,
    UserError,
    compute_metric,
    fingerprint,
    global_denominator,
    load_config,
    mean_losses,
    micro_batches,
    step_optimizer,
)
from toolkit.distributed import rank

POINTS = list(torch.linspace(-1, 1, 40).reshape(20, 2))


def configured(path="run", **values):
    return load_config(RunConfig, **{"path": path, "steps": 4, "batch_size": 4, **values})


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, state):
        self.state = state["state"]


def prepared(run):
    model = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.5), nn.Linear(8, 1))
    return run.prepare(model, torch.optim.SGD(model.parameters(), 0.1))


def step(run, model, optimizer, batch):
    run.accelerator.backward(model(batch).square().mean())
    step_optimizer(optimizer, run.accelerator)
    run.clock.tick()
    run.save_if_due()


def without_a_dataset(path, steps):
    with Run(configured(path, steps=steps)) as run:
        model, optimizer = prepared(run)
        run.resume(model=model, optimizer=optimizer)
        torch.randn(5)  # Set-up that a resume repeats.
        while not run.finished:
            step(run, model, optimizer, torch.randn(4, 2) + np.random.rand())


def mixup(samples):
    batch = default_collate(samples)
    return batch.lerp(batch[torch.randperm(len(batch))], np.random.rand() * random.random())


def with_mixup(path, steps, **values):
    with Run(configured(path, steps=steps, **values)) as run:
        model, optimizer = prepared(run)
        run.resume(model=model, optimizer=optimizer)
        for batch in run.batches(POINTS, collate=mixup):
            step(run, model, optimizer, batch)


@pytest.mark.parametrize("loop", [without_a_dataset, with_mixup])
def test_random_draws_repeat_on_resume(loop):
    loop("straight", 4)
    loop("resumed", 2)
    loop("resumed", 4)
    assert_same_weights("resumed", "straight")


def test_a_random_collator_is_the_same_in_workers_and_in_every_evaluation():
    with_mixup("here", 3)
    with_mixup("workers", 3, workers=1)
    assert_same_weights("workers", "here")
    with Run(configured()) as run:
        first, second = (list(run.evaluation_batches(POINTS, None, 4, mixup)) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_loop_that_nothing_seeds_is_refused():
    with pytest.raises(UserError, match="a resume will not repeat"), Run(configured()) as run:
        model, optimizer = prepared(run)
        run.resume(model=model, optimizer=optimizer)
        step(run, model, optimizer, torch.ones(4, 2))


def scheduled(steps):
    with Run(configured("scheduled", steps=steps)) as run:
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: np.float64(0.5) ** n)
        model, optimizer, scheduler = run.prepare(model, optimizer, scheduler)
        run.resume(model=model, optimizer=optimizer)
        for _ in run.batches(POINTS):
            optimizer.step()
            scheduler.step()
            run.clock.tick()
            run.save_if_due()
    return scheduler.get_last_lr()


def by_tokens(path, accumulate):
    rows = [torch.arange(1.0, length + 1) for length in (1, 7, 2, 4)]
    with Run(configured(path, steps=1, accumulate=accumulate)) as run:
        model = nn.Linear(1, 1)
        model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 0.01))
        run.resume(model=model, optimizer=optimizer)
        for batch in run.batches(rows, collate=torch.cat, per_micro_batch=True):
            count = sum(map(len, micro_batches(batch, run.accelerator)))
            tokens, losses = global_denominator(count, run.accelerator), []
            for part in micro_batches(batch, run.accelerator, model):
                losses.append({"loss": model(part[:, None]).square().sum() / tokens})
                run.accelerator.backward(losses[-1]["loss"])
            step_optimizer(optimizer, run.accelerator)
            run.clock.tick()
            run.log(mean_losses(losses))
            run.save_if_due()


def with_queues(steps, wrap=lambda queue: queue, path="queues"):
    with Run(configured(path, steps=steps)) as run:
        model, queue = nn.Linear(1, 1), Holder([])
        model.register_buffer("total", torch.zeros(()))
        run.resume(model=model, queue=wrap(queue))
        while not run.finished:
            queue.state.append(10 * rank() + run.clock.step)
            model.total += 1 + rank() * (path == "queues")
            run.clock.tick()
            run.save_if_due()
    return queue.state, model.total.item()


class Reentrant(nn.Linear):
    def forward(self, x):
        return checkpoint(super().forward, x.requires_grad_(), use_reentrant=True)


def reentrant(path, **options):
    try:
        with Run(configured(path), **options) as run:
            model = nn.Sequential(Reentrant(2, 2), nn.Linear(2, 1))
            model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
            run.resume(model=model, optimizer=optimizer)
            for batch in run.batches(POINTS):
                step(run, model, optimizer, batch)
    except UserError as error:
        return str(error)


def idle_process():
    from torchmetrics import MetricCollection
    from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC

    scores, labels = torch.tensor([[0.9, 0.1], [0.6, 0.4], [0.2, 0.8]]), torch.tensor([0, 1, 1])
    outcomes = []
    with Run(configured("idle")) as run:
        for batch_size in (3, 1):
            metric = MetricCollection(
                {"auroc": MulticlassAUROC(2), "accuracy": MulticlassAccuracy(2, average="micro")}
            )
            for rows, _ in run.evaluation_batches(range(3), batch_size=batch_size):
                metric.update(scores[rows], labels[rows])
            outcomes.append({key: value.item() for key, value in compute_metric(metric).items()})
    return outcomes


def is_synchronised(wanted):
    with Run(configured(f"norm-{wanted}", sync_batch_norm=wanted)) as run:
        norm = nn.BatchNorm1d(1, momentum=1)
        run.prepare(norm)(torch.full((2, 1), float(rank())))
    return norm.running_mean.item() == 0.5


def habits():
    by_tokens("tokens", 2)
    with_queues(1)
    with_queues(1, PerProcess, "declared")
    return {
        "lr": [scheduled(2), scheduled(3)],
        "queue": with_queues(2),
        "metrics": idle_process(),
        "norms": [is_synchronised(True), is_synchronised(False)],
        "reentrant": [
            reentrant("fixed", ddp_options={"find_unused_parameters": False}),
            reentrant("broken"),
        ],
    }


@pytest.mark.slow
def test_habits_on_two_processes():
    launch = in_processes(2, habits).succeeded()
    first, second = launch.values
    assert first["lr"] == second["lr"] == [[0.25], [0.125]]
    assert (first["queue"], second["queue"]) == (([0, 1], 2), ([10, 11], 4))
    scores = pytest.approx({"auroc": 1.0, "accuracy": 2 / 3})
    assert first["metrics"] == second["metrics"] == [scores, scores]
    assert "call toolkit.compute_metric" in launch.output
    assert first["norms"] == [True, False]
    assert first["reentrant"][0] is None
    assert "use_reentrant=False" in first["reentrant"][1]

    by_tokens("whole", 1)
    torch.testing.assert_close(final_weights("tokens"), final_weights("whole"))
    assert metrics("tokens")[0]["train/loss"] == pytest.approx(metrics("whole")[0]["train/loss"])

    with pytest.raises(UserError, match="total differs between the 2 processes"):
        with_queues(3)
    with pytest.raises(UserError, match="Resume on 2, or share it out"):
        with_queues(3, PerProcess, "declared")

    def merge(states, rank, count):
        return {"state": [item for state in states for item in state["state"]][rank::count]}

    assert with_queues(2, lambda queue: PerProcess(queue, merge), "declared")[0] == [0, 10, 1]


def test_numpy_values_and_deques_come_back_as_they_were():
    state = [np.float32(0.1), np.int64(3), np.bool_(True), np.eye(2)[::-1], np.empty(0), {1, 2}]
    state += [deque([np.float64(2)], maxlen=3), np.random.RandomState(0).get_state()]
    with Run(configured()) as run:
        run.resume(holder=Holder(state))
        run.save()
    with Run(configured()) as run:
        run.resume(holder=(holder := Holder()))
    assert repr(holder.state) == repr(state)


@pytest.mark.parametrize("value", [Path("x"), np.array([None]), lambda: 0])
def test_state_that_could_not_be_read_is_refused_at_the_first_step(value):
    with pytest.raises(UserError, match=r"holder\['state'\] holds a"), Run(configured()) as run:
        run.resume(holder=Holder(value)).tick()
        run.save_if_due()


def test_the_example_loads_init():
    regression.train(load_config(regression.Config, path="first", steps=3))
    torch.save(nn.Linear(1, 1).state_dict(), "other.pt")
    regression.train(load_config(regression.Config, path="second", steps=0, seed=1, init="first"))
    assert_same_weights("second", "first")
    regression.train(load_config(regression.Config, path="third", mode="test", init="first"))
    assert results("third")[0]["error"] == results("first")[0]["error"]
    for init, message in (("missing.pt", "does not exist"), ("other.pt", "does not fit")):
        with pytest.raises(UserError, match=message):
            regression.train(load_config(regression.Config, path="fourth", init=init))


def counting(stop_at=None, late=False, tests=True, best="score", **values):
    """A model whose one weight is its step, and which scores best at step 2."""
    with Run(configured(**values), best=best) as run:
        model = nn.Linear(1, 1)
        clock, trained = run.resume(model=model), []
        for _ in run.batches(POINTS):
            clock.tick()
            trained.append(clock.step)
            nn.init.constant_(model.bias, clock.step)
            run.report("val", {"score": -abs(clock.step - 2)})
            if clock.step == stop_at and not late:
                run.finish()
            run.save_if_due()
            if clock.step == stop_at and late:
                run.finish()
        for _ in run.checkpoints_to_test() if tests else ():
            run.record_test(regression.Evaluation([], {"score": 0}))
    return trained, model.bias.item()


def test_the_model_ends_with_the_best_weights_on_every_launch():
    assert [counting(), counting()] == [([1, 2, 3, 4], 2), ([], 2)]
    assert len(results("run")) == 1


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("stop_at", [2, 3])
def test_an_early_stop_holds_until_more_steps_are_asked_for(stop_at, late):
    assert counting(stop_at, late, tests=False)[0][-1] == stop_at
    assert counting()[0] == []
    assert counting(steps=5)[0] == list(range(stop_at + 1, 6))


def test_a_mistyped_best_stops_at_the_first_validation_and_loses_nothing(capsys):
    with pytest.raises(UserError, match="did you mean 'score'"):
        counting(best="val_score")
    assert counting()[0] == [2, 3, 4]
    counting(best="fid", path="unlike")
    assert capsys.readouterr().err.count("no best checkpoint is kept") == 1
    with pytest.raises(UserError, match="higher or lower"):
        Run(configured(), best="score", better="max")


def test_epochs_become_steps():
    assert counting(epochs=1.5)[0][-1] == 8
    saved = yaml.safe_load(Path("run/config.yml").read_text())
    assert (saved["steps"], saved["schedule_steps"], saved.get("epochs")) == (8, 8, None)
    assert counting(epochs=1.5)[0] == []
    assert counting(epochs=2)[0] == [9, 10]
    assert yaml.safe_load(Path("run/config.yml").read_text())["schedule_steps"] == 8
    with Run(configured("early", epochs=3), epoch_size=10) as run:
        assert run.schedule_steps == 8
    with pytest.raises(UserError, match="epoch_size="), Run(configured("late", epochs=1)) as run:
        run.resume().tick()
        run.save_if_due()


def test_other_data_is_refused_without_a_fingerprint():
    for name, text in (("a.txt", "one"), ("copy.txt", "one"), ("b.txt", "two")):
        Path(name).write_text(text)
        assert configured(data=name).data  # A loop must read the setting.
    counting(data="a.txt", steps=1)
    for other in ("b.txt", "owner/name", None):
        with pytest.raises(UserError, match="trained on other data"):
            counting(data=other)
    assert counting(data="copy.txt", steps=2)[0] == [2]
    Path("copy.txt").rename("moved.txt")
    assert configured(data="moved.txt").data
    assert counting(data="moved.txt", steps=3)[0] == [3]
    assert fingerprint("moved.txt") == fingerprint(Path("a.txt")) != fingerprint("b.txt")

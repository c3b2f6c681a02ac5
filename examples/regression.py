"""A whole recipe in one file: learn a noisy function. Copy it to start your own."""

from dataclasses import dataclass, field

import datasets
import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from toolkit import (
    Draw,
    Evaluation,
    Run,
    RunConfig,
    Schedule,
    evaluating,
    launch,
    mean_losses,
    micro_batches,
    set_learning_rate,
    step_optimizer,
)


@dataclass
class Config(RunConfig):
    """Fit a small network to a sum of sines."""

    recipe = "regression"
    steps: int = 500
    batch_size: int = 48
    width: int = 64
    """Hidden units per layer."""
    schedule: Schedule = field(default_factory=lambda: Schedule(3e-3, warmup=10, decay="cosine"))


def make_points(count: int, seed: int) -> datasets.Dataset:
    x = np.random.default_rng(seed).uniform(-2, 2, (count, 2))
    y = np.sin(x).sum(1, keepdims=True)
    return datasets.Dataset.from_dict({"x": x, "y": y}).with_format("torch")


def jitter(point: dict[str, Tensor], draw: Draw) -> dict[str, Tensor]:
    return {**point, "x": point["x"] + draw.rng.normal(0, 0.01)}


def update(
    model: nn.Module, optimizer: torch.optim.Optimizer, batch: dict, accelerator: Accelerator
) -> dict[str, Tensor]:
    losses = []
    for part in micro_batches(batch, accelerator, model):
        loss = nn.functional.mse_loss(model(part["x"]), part["y"])
        accelerator.backward(loss)
        losses.append({"loss": loss})
    step_optimizer(optimizer, accelerator)
    return mean_losses(losses)


def evaluate(model: nn.Module, points: datasets.Dataset, run: Run) -> Evaluation:
    records = {}
    with evaluating(model) as network:
        for indices, batch in run.evaluation_batches(points, batch_size=4):
            errors = (network(batch["x"]) - batch["y"]).abs().flatten()
            records |= {i: {"error": error} for i, error in zip(indices, errors, strict=True)}
    return Evaluation.gather(records)


def train(config: Config) -> None:
    training, validation = make_points(500, seed=0), make_points(11, seed=1)
    with Run(config, best="error", better="lower") as run:
        width = config.width
        hidden = [nn.Linear(2, width), nn.BatchNorm1d(width), nn.GELU(), nn.Linear(width, width)]
        model = nn.Sequential(*hidden, nn.GELU(), nn.Linear(width, 1))
        run.load_init(model=model)
        model, optimizer = run.prepare(model, torch.optim.AdamW(model.parameters()))
        clock = run.resume(model=model, optimizer=optimizer)

        for batch in run.batches(training, jitter):
            set_learning_rate(optimizer, config.schedule(clock.step, run.schedule_steps))
            losses = update(model, optimizer, batch, run.accelerator)
            clock.tick()
            run.log(losses)
            if run.validation_due:
                run.report("val", evaluate(model, validation, run))
            run.save_if_due()

        for _ in run.checkpoints_to_test():
            run.record_test(evaluate(model, validation, run))


if __name__ == "__main__":
    launch(train, Config)

"""A user's own loop, with faults on request. It also runs as a script."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from toolkit import EMA, Run, RunConfig, distributed, launch, micro_batches, step_optimizer
from toolkit.cli import parse_config

POINTS = list(torch.linspace(-1, 1, 64).reshape(32, 2))


@dataclass
class Config(RunConfig):
    recipe = "loop"
    steps: int = 6
    batch_size: int = 4
    threads: int | None = 1
    save_every: int = 2
    validate_every: int = 2
    log_every: int = 1
    lr: float = 0.01
    decays: bool = False


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def spin():
    while True:
        time.sleep(0.01)
        time.sleep(0.02)


def fault_from_file(run, part):
    """Act on a file named `ACTION-STEP-RANK`, once, or each time if it is not empty."""
    if len(part) > int(os.environ.get("FITS", 99)):
        raise torch.OutOfMemoryError
    for path in Path().glob(f"*-{run.clock.step}-{distributed.rank()}"):
        if not path.read_text():
            path.unlink()
        run.wait_for_save() if distributed.world_size() == 1 else None
        globals()[path.name.partition("-")[0]]()


def train(config, fault=fault_from_file, points=POINTS):
    with Run(config, best="error", better="lower") as run:
        model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        run.load_init(model=model)
        optimizer = torch.optim.Adam(model.parameters(), config.lr)
        decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) if config.decays else None
        model, optimizer, decay = run.prepare(model, optimizer, decay)
        ema = EMA(model, 0.9)
        clock = run.resume(model=model, optimizer=optimizer, ema=ema)
        for batch in run.batches(points):
            for part in micro_batches(batch, run.accelerator, model):
                loss = (model(part) - part.sum(1, keepdim=True)).square().mean()
                run.accelerator.backward(loss * (fault(run, part) or 1))
            norm = step_optimizer(optimizer, run.accelerator, clip_norm=10)
            if decay:
                decay.step()
            ema.update(model, clock.step)
            clock.tick()
            run.log({"loss": loss}, grad_norm=norm)
            if run.validation_due:
                run.report("val", {"error": loss})
            run.save_if_due()
    return run


def command(flags, **options):
    return train(parse_config(Config, flags.split()), **options)


if __name__ == "__main__":
    launch(train, Config)

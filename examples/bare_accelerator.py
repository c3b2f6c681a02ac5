"""Exact resume with a bare Accelerator: the clock, the loader and atomic checkpoints, and no Run.

Kill it at any moment, and run it again: python examples/bare_accelerator.py FOLDER [STEPS]
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import nn
from torch.utils.data import TensorDataset

from toolkit import Clock, infinite_loader, load_checkpoint, newest_checkpoint, save_checkpoint
from toolkit.data import seed_globals

SEED, BATCH_SIZE, SAVE_EVERY = 0, 48, 100


def train(folder: Path, steps: int) -> None:
    # This option also keeps DDP from reordering its sums after a launch's first step.
    ddp = DistributedDataParallelKwargs(find_unused_parameters=True)
    accelerator = Accelerator(cpu=not torch.cuda.is_available(), kwargs_handlers=[ddp])
    seed_globals(SEED)
    x = torch.rand(500, 2) * 4 - 2
    points = TensorDataset(x, x.sin().sum(1, keepdim=True))
    model = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Dropout(0.02), nn.Linear(64, 1))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-2))

    clock = Clock(BATCH_SIZE, epoch_size=len(points))
    if checkpoint := newest_checkpoint(folder):
        load_checkpoint(checkpoint, clock, model=model, optimizer=optimizer)
        accelerator.print(f"resuming at step {clock.step}")

    batches = infinite_loader(points, clock, seed=SEED, device=accelerator.device)
    while clock.step < steps:
        inputs, targets = next(batches)
        # Seeded by the step, so that dropout draws the same masks after a resume.
        seed_globals(SEED, clock.step, accelerator.process_index, device=accelerator.device)
        loss = nn.functional.mse_loss(model(inputs), targets)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        clock.tick()
        if clock.every(SAVE_EVERY) or clock.step == steps:
            save_checkpoint(folder, clock, model=model, optimizer=optimizer)
            accelerator.print(f"step {clock.step}, epoch {clock.epoch}: loss {loss.item():.4f}")
    accelerator.end_training()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default="runs/bare_accelerator")
    parser.add_argument("steps", type=int, nargs="?", default=500)
    train(**vars(parser.parse_args()))

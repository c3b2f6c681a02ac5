"""A plain PyTorch loop that resumes by itself, exactly unless `--fault` plants a mistake."""

import argparse
import copy
from pathlib import Path

import numpy as np
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--fault")
parser.add_argument("--out", type=Path, default="out")
parser.add_argument("--data", help="a file of 64 points, to use in place of random ones")
args = parser.parse_args()
torch.manual_seed(0)
np.random.seed(0)
points = torch.load(args.data) if args.data else torch.randn(64, 4)
model = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.1), nn.Linear(16, 1))
ema, optimizer = copy.deepcopy(model), torch.optim.AdamW(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "ema": ema}

start, file = 0, args.out / "last.pt"
args.out.mkdir(exist_ok=True)
if file.exists():
    saved = torch.load(file, weights_only=False)
    for name in parts.keys() - {args.fault}:
        parts[name].load_state_dict(saved[name])
    torch.set_rng_state(saved["torch"])
    if args.fault != "numpy":
        np.random.set_state(saved["numpy"])
    start = saved["step"] + (args.fault != "step_twice")

for step in range(start, 24):
    epoch, place = divmod(step, 8)
    order = torch.randperm(64, generator=torch.Generator().manual_seed(epoch))
    x = points[order[8 * place : 8 * place + 8]]
    noise = torch.tensor(np.random.normal(0, 0.1, (8, 1)), dtype=torch.float32)
    nn.functional.mse_loss(model(x), x[:, :1].sin() + noise).backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    for average, weight in zip(ema.parameters(), model.parameters(), strict=True):
        average.detach().lerp_(weight.detach(), 0.1)
    with Path("train.log").open("a") as log:
        print(step, file=log)
    if step % 4 == 3:
        state = {name: part.state_dict() for name, part in parts.items()}
        generators = {"torch": torch.get_rng_state(), "numpy": np.random.get_state()}
        torch.save({**state, **generators, "step": step}, file)

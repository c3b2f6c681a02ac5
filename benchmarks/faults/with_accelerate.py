"""A loop with a bare `Accelerator`, which resumes exactly unless `--fault` plants a mistake."""

import argparse

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
for flag in ("--fault", "--out", "--resume"):
    parser.add_argument(flag)
args = parser.parse_args()
accelerator = Accelerator()
if args.fault != "unseeded":
    set_seed(0)
points = torch.randn(64, 4)
model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 1))
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01))
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 24)
if args.fault != "scheduler":
    accelerator.register_for_checkpointing(scheduler)

step = 0
if args.resume and args.fault != "never_loads":
    accelerator.load_state(args.resume)
    step = int(args.resume.rpartition("_")[2])

for epoch in range(step // 8, 3):
    generator = torch.Generator().manual_seed(epoch)
    loader = DataLoader(points, 8, shuffle=True, generator=generator)
    for x in accelerator.skip_first_batches(loader, step % 8 * (args.fault != "no_skip")):
        accelerator.backward(nn.functional.mse_loss(model(x), x[:, :1].sin()))
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        step += 1
        if step % 4 == 0:
            accelerator.save_state(f"{args.out}/step_{step}")

"""A Lightning script that saves after each epoch, exactly unless `--fault` plants a mistake.

`--fault stock` leaves everything to Lightning, and saves in the middle of an epoch too.
"""

import argparse

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
for flag in ("--fault", "--resume"):
    parser.add_argument(flag)
args = parser.parse_args()


class ByEpoch:
    """It reads the epoch late, as a resume builds its loader before it has advanced the epoch."""

    def __len__(self):
        return len(points)

    def __iter__(self):
        generator = torch.Generator().manual_seed(model.current_epoch)
        yield from torch.randperm(len(points), generator=generator).tolist()


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 1))
        self.calls = 0

    def training_step(self, x):
        self.calls += 1
        warmth = (self.calls if args.fault == "counter" else self.global_step + 1) / 24
        return warmth * nn.functional.mse_loss(self.net(x), x[:, :1].sin())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2)]

    def train_dataloader(self):
        if args.fault == "stock":
            return DataLoader(points, 8, shuffle=True)
        return DataLoader(points, 8, sampler=ByEpoch(), generator=torch.Generator())

    def on_save_checkpoint(self, checkpoint):
        checkpoint["generator"] = torch.get_rng_state()

    def on_load_checkpoint(self, checkpoint):
        if args.fault not in ("generator", "stock"):
            torch.set_rng_state(checkpoint["generator"])


lightning.seed_everything(0)
points, model = torch.randn(64, 4), Regressor()
if args.resume and args.fault == "weights_only":
    model, args.resume = Regressor.load_from_checkpoint(args.resume), None
saver = ModelCheckpoint(every_n_train_steps=5 if args.fault == "stock" else None)
lightning.Trainer(max_epochs=3, callbacks=saver).fit(model, ckpt_path=args.resume)

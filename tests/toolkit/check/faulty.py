"""A small recipe with the mistakes and habits that `--faults` lists."""

import time
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn
from torch.utils.data import default_collate

from toolkit import EMA, Evaluation, Run, RunConfig, evaluating, launch
from toolkit.distributed import rank


@dataclass
class Config(RunConfig):
    recipe = "faulty"
    faults: list[str] = field(default_factory=list)


def train(config):
    faults = set(config.faults)
    points = np.random.default_rng(0).normal(size=(101, 4)).astype("float32")
    if "set_order" in faults:
        points = points[[int(row) for row in {str(row) for row in range(101)}]]
    unseeded, kept = np.random.default_rng(), np.random.default_rng(1)

    def transform(point, draw):
        rng = unseeded if "unseeded" in faults else kept if "kept_generator" in faults else draw.rng
        return {"x": point + np.float32(rng.normal(0, 0.1)), "y": np.sin(point[:1])}

    def collate(samples):
        batch = default_collate(samples)
        if "unmasked_padding" in faults:
            batch["y"] = nn.functional.pad(batch["y"], (0, int(batch["x"].max() * 9)))
        share = float(np.random.uniform()) if "mixup" in faults else 1
        return {key: share * rows + (1 - share) * rows.flip(0) for key, rows in batch.items()}

    def evaluate(model):
        records, errors = {}, []
        with evaluating(model) as network:
            for indices, batch in run.evaluation_batches(points[:7], batch_size=2):
                batch = nn.functional.dropout(batch, training="dropout_in_eval" in faults)
                errors += network(batch).abs().flatten().tolist()
                records |= {index: {"error": errors[-1]} for index in indices}
        if "local_score" in faults:
            return {"error": np.mean(errors)}
        return Evaluation.gather(records).means | {"seconds": time.time()}

    with Run(config) as run:
        dropout = nn.Dropout(0.5 if "dropout" in faults else 0)
        network = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), dropout, nn.Linear(16, 1))
        model, optimizer = run.prepare(network, torch.optim.AdamW(network.parameters(), 0.01))
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer.optimizer, 2)
        ema = EMA(model, 0.5)
        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "ema": ema}
        clock = run.resume(**{key: state[key] for key in state if f"lost_{key}" not in faults})

        baseline = 0.0
        for batch in run.batches(points, transform, collate):
            x, y = batch["x"], batch["y"] - baseline
            if "lost_counter" in faults:
                baseline += 0.1
            if "noise" in faults:
                x = x + torch.randn_like(x)
            if "rank_noise" in faults:
                generator = torch.Generator().manual_seed(100 * clock.step + rank())
                x = x + torch.randn(x.shape, generator=generator)
            if "wrong_fast_form" in faults and not config.plain:
                x = x * 1.1
            errors = ((network if "unwrapped" in faults else model)(x) - y).square()
            weights = y.abs() if "local_denominator" in faults else torch.ones_like(y)
            loss = (errors * weights).sum() / weights.sum()
            run.accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            ema.update(model, clock.step)
            clock.tick()
            run.log({"loss": loss})
            if run.validation_due:
                run.report("val", evaluate(ema))
                if "left_in_eval" in faults:
                    model.eval()
            if "never_saves" not in faults:
                run.save_if_due()


if __name__ == "__main__":
    launch(train, Config)

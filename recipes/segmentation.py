"""Train the token-sparse 3-D segmenter of Zhou et al. (IPMI 2023), or its dense twin.

accelerate launch recipes/segmentation.py                 # a demo on generated phantoms
accelerate launch recipes/segmentation.py --data Task04_Hippocampus/ -c hippocampus_light
"""

import recipes.quick_help  # noqa: F401

from functools import partial

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from recipes.volumes.config import Config
from recipes.volumes.data.crops import training_crop
from recipes.volumes.data.splits import open_splits
from recipes.volumes.data.targets import Targets
from recipes.volumes.evaluation import evaluate
from recipes.volumes.loading import build_network, load_pretrained, with_tested_model
from recipes.volumes.losses import segmentation_losses
from recipes.volumes.networks.network import parameter_groups
from recipes.volumes.performance import optimize
from toolkit import (
    Run,
    launch,
    logger,
    mean_losses,
    micro_batches,
    set_learning_rate,
    step_optimizer,
)


def build_optimizer(model: nn.Module, config: Config) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameter_groups(model, config), betas=(0.9, 0.95))


def update(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batch: dict,
    accelerator: Accelerator,
    config: Config,
) -> dict[str, Tensor]:
    """Take one optimiser step on the Dice and cross-entropy losses, and return their means."""
    targets, losses = Targets(config), []
    for micro_batch in micro_batches(batch, accelerator, model):
        logits = model(micro_batch["image"], **micro_batch["noise"])
        target = targets.encode(micro_batch["classes"])
        losses.append(segmentation_losses(logits, target, config))
        accelerator.backward(losses[-1]["loss"])
    step_optimizer(optimizer, accelerator)
    return mean_losses(losses)


def train(config: Config) -> None:
    """Train or resume a run, then test its best checkpoint.

    Args:
        config: The settings. With `mode="test"`, only the test runs.

    Example:
        >>> train(load_config(Config, "hippocampus", data="Task04_Hippocampus"))
    """
    data = open_splits(with_tested_model(config))
    best, size = "key_dice" if config.key_labels else "dice", len(data.training)
    with Run(data.config, data=data.splits.fingerprints, best=best, epoch_size=size) as run:
        config, model = run.config, build_network(run.config)
        if run.is_fresh:
            load_pretrained(model, config)
        data.fill_cache()
        model = optimize(model, run.performance)
        model, optimizer = run.prepare(model, build_optimizer(model, config))
        clock = run.resume(model=model, optimizer=optimizer)
        data.splits.record_training(run)
        if not run.finished:
            logger.info(f"peak learning rate: {config.schedule.lr:g}")

        step = run.performance.graph(update, optimizer)
        for batch in run.batches(data.training, partial(training_crop, config)):
            lr = config.schedule(clock.step, run.schedule_steps)
            group_lrs = [lr * group["rate_scale"] for group in optimizer.param_groups]
            set_learning_rate(optimizer, *group_lrs)
            losses = step(model, optimizer, batch, run.accelerator, config)
            clock.tick()
            run.log(losses, lr=lr)
            if run.validation_due:
                run.report("val", evaluate(model, data.validation, run, "val"))
            run.save_if_due()

        for _ in run.checkpoints_to_test():
            data.splits.record_test(run, evaluate(model, data.test, run, "test"))


if __name__ == "__main__":
    launch(train, Config)

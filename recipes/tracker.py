"""Train the SiamABC single-object tracker (Zaveri, Patel, Gu and Doretto, WACV 2025).

accelerate launch recipes/tracker.py                               # a demo on built-in photos
accelerate launch recipes/tracker.py --data clips/ --init fear-xs  # fine-tune a published tracker
accelerate launch recipes/tracker.py --data photos/ -c small       # from photos alone, on a CPU
accelerate launch recipes/tracker.py --data got10k/ -c s_tiny      # the paper's settings
"""

import recipes.quick_help  # noqa: F401

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from recipes.tracking.calibration import calibrate
from recipes.tracking.config import Config
from recipes.tracking.data.pairs import Pairs
from recipes.tracking.data.sources import open_data
from recipes.tracking.evaluation import (
    evaluate,
    log_next_steps,
    log_tracks,
    summarise,
    write_test_files,
)
from recipes.tracking.loading import as_calibrated, initialise, with_tested_model
from recipes.tracking.losses import tracking_losses
from recipes.tracking.networks.backbones import check_backbone
from recipes.tracking.networks.siamabc import SiamABC, crop_sides
from recipes.tracking.performance import optimize
from toolkit import Run, launch, mean_losses, micro_batches, set_learning_rate, step_optimizer

__all__ = ["Config", "train"]


def build_optimizer(model: nn.Module, config: Config) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trained, config.schedule.lr, weight_decay=config.weight_decay)


def update(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batch: dict[str, Tensor],
    accelerator: Accelerator,
    config: Config,
) -> dict[str, Tensor]:
    """Take one optimiser step on a batch of crops, and return the losses to log."""
    losses, stride = [], config.model.stride
    for part in micro_batches(batch, accelerator, model):
        outputs = model(**{name: part[name] for name in crop_sides(config.model)})
        # "loss" is the weighted sum of the score cross-entropy, the box IoU and the SimSiam terms.
        terms = tracking_losses(outputs, part["box"], part["present"], stride, config.loss)
        accelerator.backward(terms["loss"])
        losses.append(terms)
    step_optimizer(optimizer, accelerator)
    return mean_losses(losses)


def train(config: Config) -> None:
    """Train a tracker, or resume its run, and then test it.

    Args:
        config: The settings. With `mode="test"`, only the test runs.

    Example:
        >>> train(load_config(Config, "small", data="photos/"))
    """
    config = with_tested_model(config)
    check_backbone(config.model)
    data = open_data(config)
    pairs = Pairs(data.training, config)
    with Run(
        config, data=data.fingerprints, best="success_auc", epoch_size=len(pairs.epoch)
    ) as run:
        model = SiamABC(config.model)
        if run.is_fresh:
            initialise(model, config)
        model = optimize(model, run.performance)
        model, optimizer = run.prepare(model, build_optimizer(model, config))
        clock = run.resume(model=model, optimizer=optimizer)
        data.splits.record_training(run)

        step = run.performance.graph(update, optimizer)
        for batch in run.batches(pairs.epoch, pairs):
            lr = config.schedule(clock.step, run.schedule_steps)
            set_learning_rate(optimizer, lr)
            losses = step(model, optimizer, batch, run.accelerator, config)
            clock.tick()
            run.log(losses, lr=lr)
            if run.validation_due or run.finished:
                # A checkpoint stores `run.config`, and so the calibration of its own weights.
                run.config.tracker = calibrate(
                    model, data.validation, config.tracker, run.performance
                )
            if run.validation_due:
                results = evaluate(model, data.validation, run.config.tracker, run)
                run.report("val", summarise(results, config.protocol))
                log_tracks(run, "val/tracks", results)
            run.save_if_due()

        for tested in run.checkpoints_to_test():
            results = evaluate(model, data.test, as_calibrated(config.tracker, tested), run)
            write_test_files(run, results)
            data.splits.record_test(run, summarise(results, config.protocol, timed=True))
        log_next_steps(run)


if __name__ == "__main__":
    launch(train, Config)

"""Train the SiamABC single-object tracker (Zaveri, Patel, Gu and Doretto, WACV 2025).

accelerate launch recipes/tracker.py                            # a demo on built-in photos
accelerate launch recipes/tracker.py --data photos/ -c small    # a useful tracker, on a CPU
accelerate launch recipes/tracker.py --data got10k/ -c s_tiny   # the paper's settings
"""

import recipes.quick_help  # noqa: F401

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from recipes.tracking import evaluation, reports
from recipes.tracking.config import Config
from recipes.tracking.data.pairs import Pairs
from recipes.tracking.data.sources import ValidationClips, open_data
from recipes.tracking.loading import initialise, with_tested_model
from recipes.tracking.losses import tracking_losses
from recipes.tracking.networks.backbones import check_backbone
from recipes.tracking.networks.siamabc import SiamABC, crop_sides
from recipes.tracking.online import Tracker
from recipes.tracking.tuning import tune
from toolkit import (
    Run,
    SkipSample,
    distributed,
    evaluating,
    launch,
    logger,
    mean_losses,
    micro_batches,
    set_learning_rate,
    step_optimizer,
)

__all__ = ["Config", "train"]
_ILLUSTRATED_CLIPS = 12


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
    losses = []
    for part in micro_batches(batch, accelerator, model):
        outputs = model(**{name: part[name] for name in crop_sides(config.model)})
        terms = tracking_losses(
            outputs, part["box"], part["present"], config.model.stride, config.loss
        )
        accelerator.backward(terms["loss"])
        losses.append(terms)
    step_optimizer(optimizer, accelerator)
    return mean_losses(losses)


def evaluate(model: nn.Module, clips: ValidationClips, config: Config) -> list[evaluation.Attempt]:
    """Track each clip from end to end, on one of the processes."""
    attempts = {}
    with evaluating(model) as network:
        tracker = Tracker(network, config.tracker, config.plain)
        for index in range(distributed.rank(), len(clips), distributed.world_size()):
            try:
                attempts[index] = evaluation.follow(
                    tracker, clips[index], config.protocol, illustrate=index < _ILLUSTRATED_CLIPS
                )
            except SkipSample as reason:
                logger.warning(f"{reason}; skipping its clip", extra={"all_processes": True})
    return evaluation.gather(attempts)


def train(config: Config) -> None:
    config = with_tested_model(config)
    check_backbone(config.model)
    data = open_data(config)
    pairs = Pairs(data.training, config)
    with Run(config, data=data.fingerprints, best="success_auc") as run:
        model = SiamABC(config.model)
        if run.is_fresh:
            initialise(model, config)
        model, optimizer = run.prepare(tune(model, run.performance), build_optimizer(model, config))
        clock = run.resume(model=model, optimizer=optimizer)

        step = run.performance.graph(update, optimizer)
        for batch in run.batches(pairs.epoch, pairs):
            rate = config.schedule(clock.step, run.schedule_steps)
            set_learning_rate(optimizer, rate)
            losses = step(model, optimizer, batch, run.accelerator, config)
            clock.tick()
            run.log(losses, lr=rate)
            if run.validation_due:
                attempts = evaluate(model, data.validation, config)
                run.report("val", evaluation.summarise(attempts, config.protocol))
                reports.show_tracks(run, "val/tracks", attempts)
            run.save_if_due()

        for _ in run.checkpoints_to_test():
            attempts = evaluate(model, data.validation, config)
            reports.write_test_files(run, attempts)
            run.record_test(evaluation.summarise(attempts, config.protocol, timed=True))


if __name__ == "__main__":
    launch(train, Config)

"""Train the token-sparse 3-D segmenter of Zhou et al. (IPMI 2023), or its dense twin.

accelerate launch recipes/segmentation.py                 # a demo on generated phantoms
accelerate launch recipes/segmentation.py --data Task04_Hippocampus/ -c hippocampus
"""

import recipes.quick_help  # noqa: F401

import dataclasses

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from recipes.volumes import pictures
from recipes.volumes.config import Config
from recipes.volumes.data.cases import Cases
from recipes.volumes.data.crops import Crops
from recipes.volumes.data.nifti import Scan
from recipes.volumes.data.splits import open_splits
from recipes.volumes.loading import build_network, initialise, with_tested_model
from recipes.volumes.metrics import score_case
from recipes.volumes.optimizer import build_optimizer, group_rates
from recipes.volumes.segmenter import Segmenter
from recipes.volumes.targets import Targets, segmentation_losses
from recipes.volumes.tuning import tune
from toolkit import (
    Evaluation,
    Run,
    evaluating,
    launch,
    mean_losses,
    micro_batches,
    set_learning_rate,
    step_optimizer,
)

__all__ = ["Config", "train"]


def update(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batch: dict,
    accelerator: Accelerator,
    config: Config,
) -> dict[str, Tensor]:
    targets, losses = Targets(config), []
    for part in micro_batches(batch, accelerator, model):
        logits = model(part["image"], **part["noise"])
        losses.append(segmentation_losses(logits, targets.encode(part["classes"]), config))
        accelerator.backward(losses[-1]["loss"])
    step_optimizer(optimizer, accelerator)
    return mean_losses(losses)


def evaluate(model: nn.Module, cases: Cases, run: Run[Config], split: str) -> Evaluation:
    """Score whole scans on their own grids, and picture the first."""
    config, targets, records = run.config, Targets(run.config), {}
    with evaluating(model) as network:
        segmenter = Segmenter(network, config, dataclasses.replace(run.performance, compiles=False))
        for (index,), (case,) in run.evaluation_batches(cases, collate=list):
            scan, truth = Scan.open(case.pair.image), Scan.open(case.pair.label).labels()
            predicted = segmenter.labels(scan, case.volume)
            scores = score_case(
                predicted, truth, scan.spacing, targets.structures, config.key_labels
            )
            records[index] = {"name": case.name, **scores}
            if index == 0:
                picture = pictures.prediction_picture(scan, truth, predicted, config)
                run.log_image(f"{split}/prediction", picture)
            if index == 0 and config.model.is_sparse:
                run.log_image(
                    f"{split}/policy", pictures.policy_picture(network, case.volume, config)
                )
    return Evaluation.gather(records)


def train(config: Config) -> None:
    data = open_splits(with_tested_model(config))
    best = "key_dice" if config.key_labels else "dice"
    with Run(data.config, data=data.fingerprints, best=best) as run:
        config, model = run.config, build_network(run.config)
        if run.is_fresh:
            initialise(model, config)
        data.fill_cache()
        model, optimizer = run.prepare(tune(model, run.performance), build_optimizer(model, config))
        clock = run.resume(model=model, optimizer=optimizer)

        step = run.performance.graph(update, optimizer)
        for batch in run.batches(data.training, Crops(config)):
            rate = config.schedule(clock.step, run.schedule_steps)
            set_learning_rate(optimizer, *group_rates(optimizer, rate))
            losses = step(model, optimizer, batch, run.accelerator, config)
            clock.tick()
            run.log(losses, lr=rate)
            if run.validation_due:
                run.report("val", evaluate(model, data.validation, run, "val"))
            run.save_if_due()

        for _ in run.checkpoints_to_test():
            run.record_test(evaluate(model, data.validation, run, "test"))


if __name__ == "__main__":
    launch(train, Config)

"""Train SSU, ZITS's small network that doubles the size of edge and line maps.

accelerate launch recipes/ssu.py --data photos/ -c zits
"""

import recipes.quick_help  # noqa: F401

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn import functional as F

from recipes.inpainting.config import SsuConfig as Config
from recipes.inpainting.data import Data
from recipes.inpainting.losses import total
from recipes.inpainting.model import to_uint8
from recipes.inpainting.networks.upsampler import StructureUpsampler
from recipes.inpainting.pretrained import open_detector
from recipes.inpainting.samples import UpsamplerSamples, to_floats
from recipes.inpainting.stages import open_init
from recipes.inpainting.tuning import tune_upsampler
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
from toolkit.data import Photos, contact_sheet

__all__ = ["Config", "train"]
cross_entropy = F.binary_cross_entropy_with_logits


def build_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters())


def update(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batch: dict[str, Tensor],
    accelerator: Accelerator,
) -> dict[str, Tensor]:
    parts = []
    for part in micro_batches(batch, accelerator, model):
        large, small = model(part["given"])
        losses = {
            "large_loss": cross_entropy(large, part["large"]),
            "small_loss": cross_entropy(small, part["small"]),
        }
        accelerator.backward(total(losses))
        parts.append(losses)
    step_optimizer(optimizer, accelerator)
    return mean_losses(parts)


def evaluate(model: nn.Module, photos: Photos, samples: UpsamplerSamples, run: Run) -> Evaluation:
    records: dict[int, dict] = {}
    for indices, batch in run.evaluation_batches(photos, samples, batch_size=4):
        batch = to_floats(batch)
        with evaluating(model) as upsampler:
            logits, _ = upsampler(batch["given"])
        if not records:
            columns = (
                F.interpolate(batch["given"], scale_factor=2),
                logits.sigmoid(),
                batch["large"],
            )
            rows = list(zip(*(to_uint8(1 - maps)[..., 0] for maps in columns), strict=True))
            run.log_image("lines", contact_sheet(rows, ["given", "doubled", "true"]))
        losses = cross_entropy(logits, batch["large"], reduction="none").mean((1, 2, 3))
        for index, loss in zip(indices, losses, strict=True):
            records[index] = {"name": photos.names[index], "loss": loss}
    return Evaluation.gather(records)


def train(config: Config) -> None:
    data, detector = Data(config), open_detector(config.sketches.detector)
    config, given = open_init(config, "upsampler")

    with Run(config, data=data.fingerprints, best="loss", better="lower") as run:
        model = StructureUpsampler(config.upsampler)
        if given:
            given.load_into(model)
        model, optimizer = run.prepare(
            tune_upsampler(model, run.performance), build_optimizer(model)
        )
        clock = run.resume(upsampler=model, optimizer=optimizer)

        true_lines = data.detected_lines(data.validation, detector, run.device)
        lines = true_lines if run.finished else data.training_lines(detector, run.device)
        validation = UpsamplerSamples(config, true_lines)
        step, layout = run.performance.graph(update, optimizer), run.performance.memory_format
        for batch in run.batches(data.samples, UpsamplerSamples(config, lines)):
            rate = config.schedule(clock.step, run.schedule_steps)
            set_learning_rate(optimizer, rate)
            losses = step(model, optimizer, to_floats(batch, layout), run.accelerator)
            clock.tick()
            run.log(losses, lr=rate)
            if run.validation_due:
                run.report("val", evaluate(model, data.validation, validation, run))
            run.save_if_due()

        for _ in run.checkpoints_to_test():
            run.record_test(evaluate(model, data.validation, validation, run))


if __name__ == "__main__":
    launch(train, Config)

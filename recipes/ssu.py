"""Train SSU, ZITS's small network that doubles the size of edge and line maps.

accelerate launch recipes/ssu.py --data photos/ -c zits
"""

import recipes.quick_help  # noqa: F401

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from recipes.inpainting.config import SsuConfig as Config
from recipes.inpainting.data.samples import UpsamplerSamples
from recipes.inpainting.data.splits import Data
from recipes.inpainting.evaluation import evaluate_upsampler
from recipes.inpainting.loading import load_pretrained, open_detector
from recipes.inpainting.losses import total, upsampler_losses
from recipes.inpainting.networks.tensors import to_floats
from recipes.inpainting.networks.upsampler import StructureUpsampler
from recipes.inpainting.performance import optimize_upsampler
from recipes.inpainting.stages import open_init
from toolkit import Run, launch, mean_losses, micro_batches, set_learning_rate, step_optimizer

__all__ = ["Config", "train"]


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
        large, small = model(part["input"])
        parts.append(upsampler_losses(large, small, part))
        accelerator.backward(total(parts[-1]))
    step_optimizer(optimizer, accelerator)
    return mean_losses(parts)


def train(config: Config) -> None:
    """Train or resume the run that `config` describes, and test its best checkpoint.

    Args:
        config: The settings, as from `load_config(Config, "zits", data="photos/")`.
    """
    data, detector = Data(config), open_detector(config.structure.detector)
    config, pretrained = open_init(config, "upsampler")

    with Run(config, data=data.fingerprints, best="loss", better="lower") as run:
        model = StructureUpsampler(config.upsampler)
        load_pretrained(pretrained, {"upsampler": model})
        optimize_upsampler(model, run.performance)
        model, optimizer = run.prepare(model, build_optimizer(model))
        clock = run.resume(upsampler=model, optimizer=optimizer)
        data.record_training(run)

        true_lines = data.detected_lines(data.validation, detector, run.device)
        lines = true_lines if run.finished else data.training_lines(detector, run.device)
        validation = UpsamplerSamples(config, true_lines)
        step, layout = run.performance.graph(update, optimizer), run.performance.memory_format
        for batch in run.batches(data.samples, UpsamplerSamples(config, lines)):
            lr = config.schedule(clock.step, run.schedule_steps)
            set_learning_rate(optimizer, lr)
            losses = step(model, optimizer, to_floats(batch, layout), run.accelerator)
            clock.tick()
            run.log(losses, lr=lr)
            if run.validation_due:
                run.report("val", evaluate_upsampler(model, data.validation, validation, run))
            run.save_if_due()

        for _ in run.checkpoints_to_test():
            data.splits.record_test(run, evaluate_upsampler(model, data.test, validation, run))


if __name__ == "__main__":
    launch(train, Config)

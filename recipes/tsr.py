"""Train TSR, ZITS's transformer that continues edges and lines into a hole.

accelerate launch recipes/tsr.py --data photos/ -c zits
"""

import recipes.quick_help  # noqa: F401

import sys
from functools import partial

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from recipes.inpainting.compat.command_lines import tsr_flags
from recipes.inpainting.config import TsrConfig as Config
from recipes.inpainting.data.samples import TransformerSamples
from recipes.inpainting.data.splits import Data
from recipes.inpainting.evaluation import evaluate_transformer
from recipes.inpainting.loading import load_pretrained, open_detector
from recipes.inpainting.losses import total, transformer_losses
from recipes.inpainting.networks.tensors import to_floats
from recipes.inpainting.networks.transformer import StructureTransformer
from recipes.inpainting.performance import optimize_transformer
from recipes.inpainting.stages import open_init
from recipes.inpainting.structure.guidance import transformer_batch
from toolkit import (
    Run,
    exit_on_user_error,
    launch,
    mean_losses,
    micro_batches,
    set_learning_rate,
    step_optimizer,
)

__all__ = ["Config", "train"]


def build_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0)


def update(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batch: dict[str, Tensor],
    accelerator: Accelerator,
) -> dict[str, Tensor]:
    parts = []
    for part in micro_batches(batch, accelerator, model):
        logits = model(part["image"], part["mask"], part["structure"], part["unknown"])
        parts.append(transformer_losses(logits, part["true_structure"], part["unknown"]))
        accelerator.backward(total(parts[-1]))
    step_optimizer(optimizer, accelerator, clip_norm=1.0)
    return mean_losses(parts)


def train(config: Config) -> None:
    """Train or resume the run that `config` describes, and test its best checkpoint.

    Args:
        config: The settings, as from `load_config(Config, "zits", data="photos/")`.
    """
    data, detector = Data(config), open_detector(config.structure.detector)
    config, pretrained = open_init(config, "transformer")

    with Run(config, data=data.fingerprints, best="f1", epoch_size=len(data.training)) as run:
        model = StructureTransformer(config.transformer)
        load_pretrained(pretrained, {"transformer": model})
        optimize_transformer(model, run.performance)
        model, optimizer = run.prepare(model, build_optimizer(model))
        run.start_at(config.init_step)
        clock = run.resume(transformer=model, optimizer=optimizer)
        data.record_training(run)

        true_lines = data.detected_lines(data.validation, detector, run.device)
        lines = true_lines if run.finished else data.training_lines(detector, run.device)
        detector = detector and detector.to(run.device)
        first_phase = round(config.mask_predict_from * run.schedule_steps)
        samples = TransformerSamples(config, data.training_holes, lines, first_phase)
        step, layout = run.performance.graph(update, optimizer), run.performance.memory_format
        sigma = config.structure.sigma_at(config.transformer.size)
        evaluate = partial(
            evaluate_transformer, masks=data.validation_holes, lines=true_lines, detector=detector
        )
        for batch in run.batches(data.samples, samples):
            lr = config.schedule(clock.step, first_phase or run.schedule_steps)
            set_learning_rate(optimizer, lr)
            batch = transformer_batch(to_floats(batch, layout), sigma)
            losses = step(model, optimizer, batch, run.accelerator)
            clock.tick()
            run.log(losses, lr=lr)
            if run.validation_due:
                run.report("val", evaluate(model, data.validation, run))
            run.save_if_due()

        for _ in run.checkpoints_to_test():
            data.splits.record_test(run, evaluate(model, data.test, run))


if __name__ == "__main__":
    with exit_on_user_error():
        launch(train, Config, tsr_flags(sys.argv[1:]))

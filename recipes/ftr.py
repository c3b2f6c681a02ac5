"""Train an inpainter: ZITS (Dong, Cao and Fu, 2022) or, with --lama, LaMa (Suvorov et al., 2022).

accelerate launch recipes/ftr.py                          # a demo that learns a brick wall
accelerate launch recipes/ftr.py --data faces/            # one kind of picture, on a CPU
accelerate launch recipes/ftr.py --data photos/ -c zits   # any photos, with the paper's settings
"""

import recipes.quick_help  # noqa: F401

import sys
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from recipes import ssu, tsr
from recipes.inpainting.compat.command_lines import ftr_flags
from recipes.inpainting.config import FtrConfig as Config
from recipes.inpainting.data.samples import InpaintingSamples
from recipes.inpainting.data.splits import Data
from recipes.inpainting.evaluation import Evaluator
from recipes.inpainting.loading import PretrainedNetworks, ema_networks, load_pretrained
from recipes.inpainting.losses import DiscriminatorLoss, GeneratorLoss, total
from recipes.inpainting.model import build_generator, build_restorer, by_role
from recipes.inpainting.networks.discriminator import Discriminator
from recipes.inpainting.performance import optimize, remove_autocast, training_performance
from recipes.inpainting.stages import initial_weights, plan_stages, relative_cost, trained_weights
from recipes.inpainting.structure.guidance import StructureRestorer, training_inputs
from recipes.inpainting.summary import log_outlook, log_summary
from toolkit import (
    EMA,
    Run,
    earlier_stages,
    exit_on_user_error,
    frozen,
    launch,
    mean_losses,
    micro_batches,
    ramp,
    set_learning_rate,
    step_optimizer,
)

__all__ = ["Config", "train"]


def update(
    generator: nn.Module,
    discriminator: nn.Module | None,
    g_optimizer: Optimizer,
    d_optimizer: Optimizer | None,
    g_loss: GeneratorLoss,
    d_loss: DiscriminatorLoss,
    batch: dict[str, Tensor],
    accelerator: Accelerator,
) -> dict[str, Tensor]:
    """Update the discriminator, then the generator against the updated discriminator."""
    # One prediction serves both updates, unless that would keep every micro-batch's graph alive.
    reuse_prediction = discriminator is not None and accelerator.gradient_accumulation_steps == 1
    d_losses, g_losses = [], []

    if discriminator is not None:
        for part in micro_batches(batch, accelerator, discriminator):
            with accelerator.autocast():
                with torch.set_grad_enabled(reuse_prediction):
                    prediction = generator(part)
                # This is the non-saturating loss on real and predicted images, plus R1.
                losses = d_loss(discriminator, prediction.detach(), part["image"], part["mask"])
            accelerator.backward(total(losses))
            d_losses.append(losses)
        step_optimizer(d_optimizer, accelerator)

    with frozen(discriminator) as discriminator:
        for part in micro_batches(batch, accelerator, generator):
            with accelerator.autocast():
                if not reuse_prediction:
                    prediction = generator(part)
                # This is L1, plus any adversarial, feature-matching and perceptual terms.
                losses = g_loss(discriminator, prediction, part["image"], part["mask"])
            accelerator.backward(total(losses))
            g_losses.append(losses)
    step_optimizer(g_optimizer, accelerator)
    return mean_losses(g_losses) | mean_losses(d_losses)


def train(config: Config) -> None:
    """Train or resume the run that `config` describes, and test its best checkpoint.

    Args:
        config: The settings, as from `load_config(Config, "tiny", data="photos/")`.
    """
    data = Data(config, needs_lines=not config.lama)
    config, pretrained = initial_weights(config)
    stages = plan_stages(config, pretrained)
    costs = [relative_cost(stage, len(data.training)) for stage in (*stages, config)]
    log_outlook(config)
    for stage in earlier_stages(config, stages, data.fingerprints, costs):
        pretrained |= train_stage(stage)

    with Run(config, data=data.fingerprints, best="psnr", epoch_size=len(data.training)) as run:
        generator, restorer = build_generator(config), build_restorer(config)
        discriminator = Discriminator(config.discriminator) if config.trains_discriminator else None
        g_loss, d_loss = GeneratorLoss(config), DiscriminatorLoss(config)
        evaluator = Evaluator(data, restorer, run)
        optimize(generator, restorer, discriminator, g_loss, d_loss, run)

        g_optimizer, d_optimizer = build_optimizers(generator, discriminator, config)
        generator, g_optimizer = run.prepare(generator, g_optimizer)
        discriminator, d_optimizer = run.prepare(discriminator, d_optimizer)
        remove_autocast(run, generator, discriminator)
        networks = {**by_role(generator, restorer), "discriminator": discriminator}
        load_pretrained(pretrained, networks, g_optimizer, d_optimizer)
        ema = EMA(generator, config.ema_decay) if config.ema_decay else None
        run.start_at(config.init_step)
        optimizers = {"optimizer": g_optimizer, "discriminator_optimizer": d_optimizer}
        clock = run.resume(**networks, **ema_networks(ema), **optimizers)
        data.record_training(run)

        performance = training_performance(run)
        step = partial(update, generator, discriminator, g_optimizer, d_optimizer, g_loss, d_loss)
        step = performance.graph(step, g_optimizer, d_optimizer)
        for batch in run.batches(data.samples, training_samples(data, restorer, run)):
            lr = set_learning_rates(g_optimizer, d_optimizer, run)
            batch = training_inputs(batch, restorer, run, performance)
            losses = step(batch, run.accelerator)
            if ema:
                ema.update(generator, clock.step)
            clock.tick()
            run.log(losses, lr=lr)
            if run.validation_due:
                run.report("val", evaluator.validate(ema or generator))
            run.save_if_due()

        for _ in run.checkpoints_to_test():
            data.splits.record_test(run, evaluator.test(ema or generator))
        log_summary(run, evaluator)


def build_optimizers(
    generator: nn.Module, discriminator: nn.Module | None, config: Config
) -> tuple[Optimizer, Optimizer | None]:
    """Build both optimisers. The generator's has a second parameter group for ZITS's encoder."""
    # Parameters are named, so that a later stage can take over their Adam state.
    parts = generator.named_children()
    groups = [{"params": list(part.named_parameters(role))} for role, part in parts]
    g_optimizer = AdamW(groups, weight_decay=config.weight_decay)
    if discriminator is None:
        return g_optimizer, None
    parameters = discriminator.named_parameters("discriminator")
    return g_optimizer, AdamW(parameters, weight_decay=config.discriminator_weight_decay)


def set_learning_rates(g_optimizer: Optimizer, d_optimizer: Optimizer | None, run: Run) -> float:
    """Set this step's learning rates, and return the generator's."""
    config, step = run.config, run.clock.step
    lr = config.schedule(step, run.schedule_steps)
    encoder_lr = lr * ramp(step, 0, config.encoder_warmup)
    set_learning_rate(g_optimizer, *([lr] if config.lama else [lr, encoder_lr]))
    if d_optimizer:
        d_schedule = replace(config.schedule, lr=config.discriminator_lr)
        set_learning_rate(d_optimizer, d_schedule(step, run.schedule_steps))
    return lr


def training_samples(data: Data, restorer: StructureRestorer | None, run: Run) -> InpaintingSamples:
    """Return the transform from a photo to a sample. Lines are found only if ZITS will train."""
    lines = None
    if restorer and not run.finished:
        lines = data.training_lines(restorer.detector, run.device)
    return InpaintingSamples(run.config, data.training_holes, lines)


def train_stage(stage: Any) -> PretrainedNetworks:
    """Train an earlier stage by its own recipe, and return the weights that it hands on."""
    recipes: dict[str, Any] = {"ftr": train, "tsr": tsr.train, "ssu": ssu.train}
    recipes[stage.recipe](stage)
    return trained_weights(stage)


if __name__ == "__main__":
    with exit_on_user_error():
        launch(train, Config, ftr_flags(sys.argv[1:], Config()))

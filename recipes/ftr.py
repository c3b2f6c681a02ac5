"""Train an inpainter: ZITS (Dong, Cao and Fu, 2022) or, with --lama, LaMa (Suvorov et al., 2022).

accelerate launch recipes/ftr.py                          # a demo that learns a brick wall
accelerate launch recipes/ftr.py --data photos/ -c zits   # your photos, the paper's settings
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
from recipes.inpainting import stages
from recipes.inpainting.compat.ftr_train import ftr_flags
from recipes.inpainting.config import FtrConfig as Config
from recipes.inpainting.data.samples import InpaintingSamples
from recipes.inpainting.data.splits import Data
from recipes.inpainting.evaluation import Evaluator
from recipes.inpainting.loading import (
    PretrainedNetworks,
    ema_networks,
    load_adam_state,
    load_networks,
)
from recipes.inpainting.losses import DiscriminatorLoss, GeneratorLoss, total
from recipes.inpainting.model import InpaintingModel
from recipes.inpainting.networks.discriminator import Discriminator
from recipes.inpainting.performance import optimize, optimize_update, training_performance
from recipes.inpainting.structure.guidance import training_inputs
from recipes.inpainting.summary import log_summary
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
                # The non-saturating loss on real and on predicted images, and the R1 penalty.
                losses = d_loss(discriminator, prediction.detach(), part["image"], part["mask"])
            accelerator.backward(total(losses))
            d_losses.append(losses)
        step_optimizer(d_optimizer, accelerator)

    with frozen(discriminator) as discriminator:
        for part in micro_batches(batch, accelerator, generator):
            with accelerator.autocast():
                if not reuse_prediction:
                    prediction = generator(part)
                # L1, and the adversarial, feature-matching and perceptual terms that are on.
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
    config, pretrained = stages.open_initial_weights(config)
    for stage in earlier_stages(config, stages.plan_stages(config, pretrained), data.fingerprints):
        pretrained |= train_stage(stage)

    with Run(config, data=data.fingerprints, best="psnr") as run:
        model = InpaintingModel.build(config)
        discriminator = Discriminator(config.discriminator) if config.trains_discriminator else None
        g_loss, d_loss = GeneratorLoss(config), DiscriminatorLoss(config)
        evaluator = Evaluator(data, run)
        networks = {**model.networks(), "discriminator": discriminator}
        load_networks(networks, pretrained)
        optimize(model, discriminator, g_loss, d_loss, run)

        ema = EMA(model.generator, config.ema_decay) if config.ema_decay else None
        evaluated = replace(model, generator=ema.module) if ema else model
        g_optimizer, d_optimizer = build_optimizers(model, discriminator, config)
        generator, g_optimizer = run.prepare(model.generator, g_optimizer)
        discriminator, d_optimizer = run.prepare(discriminator, d_optimizer)
        load_adam_state(g_optimizer, pretrained)
        load_adam_state(d_optimizer, pretrained)
        run.start_at(config.init_step)
        optimizers = {"optimizer": g_optimizer, "discriminator_optimizer": d_optimizer}
        clock = run.resume(**networks, **ema_networks(ema), **optimizers)

        step = partial(update, generator, discriminator, g_optimizer, d_optimizer, g_loss, d_loss)
        fast_step, performance = optimize_update(step, run), training_performance(run)
        d_schedule = replace(config.schedule, lr=config.discriminator_lr)
        for batch in run.batches(data.samples, training_samples(model, data, run)):
            lr = config.schedule(clock.step, run.schedule_steps)
            encoder_lr = lr * ramp(clock.step, 0, config.encoder_warmup)
            set_learning_rate(g_optimizer, *([lr] if config.lama else [lr, encoder_lr]))
            if d_optimizer:
                set_learning_rate(d_optimizer, d_schedule(clock.step, run.schedule_steps))
            inputs = training_inputs(batch, model.restorer, run, performance)
            losses = fast_step(inputs, run.accelerator)
            if ema:
                ema.update(generator, clock.step)
            clock.tick()
            run.log(losses, lr=lr)
            if run.validation_due:
                run.report("val", evaluator.validate(evaluated))
            run.save_if_due()

        for _ in run.checkpoints_to_test():
            run.record_test(evaluator.test(evaluated), data.test_name)
        log_summary(run, evaluator)


def build_optimizers(
    model: InpaintingModel, discriminator: nn.Module | None, config: Config
) -> tuple[Optimizer, Optimizer | None]:
    """The generator's, with a second group for ZITS's encoder, and the discriminator's."""
    # Parameters are named, so that a later stage can take over their Adam state.
    networks = model.generator.named_children()
    groups = [{"params": list(network.named_parameters(role))} for role, network in networks]
    g_optimizer = AdamW(groups, weight_decay=config.weight_decay)
    if discriminator is None:
        return g_optimizer, None
    parameters = discriminator.named_parameters("discriminator")
    return g_optimizer, AdamW(parameters, weight_decay=config.discriminator_weight_decay)


def training_samples(model: InpaintingModel, data: Data, run: Run[Config]) -> InpaintingSamples:
    lines = None
    if model.restorer and not run.finished:
        lines = data.training_lines(model.restorer.detector, run.device)
    return InpaintingSamples(run.config, data.training_holes, lines)


def train_stage(stage: Any) -> PretrainedNetworks:
    """Train an earlier stage by its own recipe, and return the weights that it hands on."""
    recipes: dict[str, Any] = {"ftr": train, "tsr": tsr.train, "ssu": ssu.train}
    recipes[stage.recipe](stage)
    return stages.trained_weights(stage)


if __name__ == "__main__":
    with exit_on_user_error():
        launch(train, Config, ftr_flags(sys.argv[1:], Config()))

"""Train an inpainter: ZITS (Dong, Cao and Fu, 2022) or, with --lama, LaMa (Suvorov et al., 2022).

accelerate launch recipes/ftr.py                          # a demo on built-in photos
accelerate launch recipes/ftr.py --data photos/ -c zits   # your photos, the paper's settings
"""

import recipes.quick_help  # noqa: F401

import shlex
import sys
from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from recipes import ssu, tsr
from recipes.inpainting import stages, zits
from recipes.inpainting.config import FtrConfig as Config
from recipes.inpainting.data import Data
from recipes.inpainting.evaluation import Judge
from recipes.inpainting.losses import total
from recipes.inpainting.samples import InpaintingSamples
from recipes.inpainting.training import Networks
from toolkit import (
    Run,
    exit_on_user_error,
    frozen,
    launch,
    logger,
    mean_losses,
    micro_batches,
    step_optimizer,
)
from toolkit.checkpoint import is_stage

__all__ = ["Config", "train"]


def update(nets: Networks, batch: dict[str, Tensor], accelerator: Accelerator) -> dict[str, Tensor]:
    """Update the discriminator, then the generator against the updated discriminator."""
    weights, critic = nets.config.losses, nets.discriminator
    # One prediction serves both, unless that would keep every micro-batch's graph alive.
    is_shared = critic is not None and accelerator.gradient_accumulation_steps == 1
    critic_parts, parts = [], []

    if critic is not None:
        for part in micro_batches(batch, accelerator, critic):
            with accelerator.autocast():
                with torch.set_grad_enabled(is_shared):
                    prediction = nets.painter(part)
                pictures = part["image"], prediction.detach(), part["mask"]
                losses = nets.discriminator_losses(critic, *pictures, weights)
            accelerator.backward(total(losses))
            critic_parts.append(losses)
        step_optimizer(nets.discriminator_optimizer, accelerator)

    with frozen(critic) as critic:
        for part in micro_batches(batch, accelerator, nets.painter):
            with accelerator.autocast():
                if not is_shared:
                    prediction = nets.painter(part)
                pictures = part["image"], prediction, part["mask"]
                losses = nets.generator_losses(critic, nets.perceptual, *pictures, weights)
            accelerator.backward(total(losses))
            parts.append(losses)
    step_optimizer(nets.optimizer, accelerator)
    return mean_losses(parts) | mean_losses(critic_parts)


def tuned_update(nets: Networks, run: Run[Config]) -> Callable[..., dict[str, Tensor]]:
    optimizers = nets.optimizer, nets.discriminator_optimizer
    return run.performance.graph(update, *optimizers) if run.config.has_fixed_size else update


def training_samples(nets: Networks, data: Data, run: Run[Config]) -> InpaintingSamples:
    structure, lines = nets.model.structure, None
    if structure and not run.finished:
        lines = data.training_lines(structure.detector, run.device)
    return InpaintingSamples(run.config, data.training_holes, lines)


def train(config: Config) -> None:
    data = Data(config, needs_lines=not config.lama)
    config, given = stages.open_given(config)
    earlier = stages.plan_stages(config, given)

    with Run(config, data=data.fingerprints, best="psnr") as run:
        nets, judge = Networks(run.config), Judge(data, run)
        nets.load(given)
        if earlier:
            logger.info(stages.describe_plan(config, given, earlier))
            nets.load(train_stages(earlier))
        nets.prepare(run)
        run.start_at(config.init_step)
        clock = run.resume(**nets.state())

        step = tuned_update(nets, run)
        for batch in run.batches(data.samples, training_samples(nets, data, run)):
            rate = nets.set_learning_rates(clock.step, run.schedule_steps)
            losses = step(nets, nets.complete(batch, run), run.accelerator)
            nets.update_average(clock.step)
            clock.tick()
            run.log(losses, lr=rate)
            if run.validation_due:
                run.report("val", judge.validate(nets.in_use))
            run.save_if_due()

        for _ in run.checkpoints_to_test():
            run.record_test(judge.test(nets.in_use))
        say_what_next(run, judge)


def train_stages(planned: dict[str, Any]) -> stages.Given:
    """Each stage is a run of its own, so it resumes, and a finished one returns at once."""
    recipes: dict[str, Callable[[Any], None]] = {"lama": train, "tsr": tsr.train, "ssu": ssu.train}
    trained: stages.Given = {}
    for name, stage in planned.items():
        recipes[name](stage)
        trained |= stages.trained_by(name, stage)
    return trained


def say_what_next(run: Run, judge: Judge) -> None:
    pictures = sorted(run.folder.glob("samples/test-*.png"))
    if is_stage(run.folder) or not pictures:
        return
    logger.info(f"\nBefore and after: {judge.picture or pictures[-1]}")
    if run.config.mode == "train":
        folder = shlex.quote(str(run.folder))
        logger.info(
            f"Fill a photo:     steadyloop inpaint {folder} photo.jpg mask.png -o filled.png"
        )
        logger.info(f"See the curves:   tensorboard --logdir {folder}")
    if not run.config.data and not run.config.val_data:
        logger.info("Use your photos:  accelerate launch recipes/ftr.py -c small --data photos/")


if __name__ == "__main__":
    with exit_on_user_error():
        launch(train, Config, zits.ftr_flags(sys.argv[1:]))

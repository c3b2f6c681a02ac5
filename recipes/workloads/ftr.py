"""The workloads of LaMa and ZITS. Inference is a whole fill, with ZITS's edge and line finding."""

from functools import partial

from torch import nn

from recipes.ftr import Config, build_optimizers, update
from recipes.inpainting.data.samples import InpaintingSamples, resized_image
from recipes.inpainting.losses import DiscriminatorLoss, GeneratorLoss
from recipes.inpainting.model import InpaintingModel
from recipes.inpainting.networks.discriminator import Discriminator
from recipes.inpainting.performance import (
    optimize,
    optimize_for_inference,
    remove_autocast,
    training_performance,
)
from recipes.inpainting.structure.guidance import training_inputs
from recipes.workloads import Workload
from recipes.workloads.photos import generated_holes, loaded, no_lines, samples_of
from toolkit import Draw, Run
from toolkit.data import Photo


def inference(run: Run[Config], batch_size: int) -> Workload:
    model = optimize_for_inference(InpaintingModel.build(run.config), run.performance)
    side = run.config.val_size

    def with_hole(photo: Photo, draw: Draw) -> dict:
        hole = generated_holes(run)(side, draw.rng)
        return {"rgb": resized_image(photo, side).copy(), "hole": hole}

    rgbs, holes = (tensor.numpy() for tensor in samples_of(with_hole, batch_size).values())
    parts = model.networks()
    sample = f"a {side}×{side} photo"
    return Workload(partial(model.fill, rgbs, holes), nn.ModuleDict(parts), parts, sample)


def training(run: Run[Config], batch_size: int) -> Workload:
    config, model = run.config, InpaintingModel.build(run.config)
    discriminator = Discriminator(config.discriminator) if config.trains_discriminator else None
    g_loss, d_loss = GeneratorLoss(config, pretrained=False), DiscriminatorLoss(config)
    optimize(model.generator, model.restorer, discriminator, g_loss, d_loss, run)
    optimizers = build_optimizers(model.generator, discriminator, config)
    generator, prepared = run.prepare(model.generator, discriminator)
    g_optimizer, d_optimizer = run.prepare(*optimizers)
    bound = partial(update, generator, prepared, g_optimizer, d_optimizer, g_loss, d_loss)
    remove_autocast(run, generator, prepared)
    step = training_performance(run).graph(bound, g_optimizer, d_optimizer)

    samples = InpaintingSamples(config, generated_holes(run), None if config.lama else no_lines)
    batch, performance = loaded(samples, batch_size, run), training_performance(run)
    helpers = {"discriminator": discriminator, "perceptual": g_loss.perceptual}
    parts = dict(model.generator.named_children())
    parts |= {name: network for name, network in helpers.items() if network}
    return Workload(
        lambda: step(training_inputs(batch, model.restorer, run, performance), run.accelerator),
        nn.ModuleDict(parts),
        parts,
        "a {0}×{0} photo".format(batch["image"].shape[1]),
        [g_optimizer, d_optimizer] if discriminator else [g_optimizer],
    )

"""LaMa or ZITS. Inference is the whole fill, with ZITS's edge and line finding on the host."""

from functools import partial

from torch import nn

from recipes.ftr import Config, tuned_update
from recipes.inpainting.model import Model
from recipes.inpainting.samples import InpaintingSamples, resized_photo
from recipes.inpainting.training import Networks
from recipes.workloads import Workload
from recipes.workloads.photos import generated_holes, loaded, no_lines, samples_of
from toolkit import Draw, Run, unwrapped
from toolkit.data import Photo

__all__ = ["Config", "inference", "training"]


def inference(run: Run[Config], batch_size: int) -> Workload:
    model, side = Model.build(run.config).place(run.performance), run.config.val_size

    def with_hole(photo: Photo, draw: Draw) -> dict:
        return {"rgb": resized_photo(photo, side), "hole": generated_holes(run)(side, draw.rng)}

    rgbs, holes = (one.numpy() for one in samples_of(with_hole, batch_size).values())
    parts = model.parts()
    sample = f"a {side}×{side} photo"
    return Workload(partial(model.fill, rgbs, holes), nn.ModuleDict(parts), parts, sample)


def training(run: Run[Config], batch_size: int) -> Workload:
    config, nets = run.config, Networks(run.config, pretrained=False)
    nets.prepare(run)
    samples = InpaintingSamples(config, generated_holes(run), None if config.lama else no_lines)
    batch = loaded(samples, batch_size, run)
    update = tuned_update(nets, run)
    helpers = {"discriminator": nets.discriminator, "perceptual": nets.perceptual}
    parts = dict(nets.model.painter.named_children())
    parts |= {name: unwrapped(one) for name, one in helpers.items() if one}
    return Workload(
        lambda: update(nets, nets.complete(batch, run), run.accelerator),
        nn.ModuleDict(parts),
        parts,
        "a {0}×{0} photo".format(batch["image"].shape[1]),
        [one for one in (nets.optimizer, nets.discriminator_optimizer) if one],
    )

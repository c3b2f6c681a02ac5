"""The tracker. Inference is the network's work for one frame, with the template already known."""

import dataclasses
from functools import partial

import torch
from torch import Tensor, nn

from recipes.tracker import Config, build_optimizer, update
from recipes.tracking.networks.siamabc import SiamABC, crop_sides
from recipes.tracking.tuning import freeze, tune
from recipes.workloads import Workload
from toolkit import Run, evaluating

__all__ = ["Config", "inference", "training"]


def inference(run: Run[Config], batch_size: int) -> Workload:
    network = SiamABC(dataclasses.replace(run.config.model, projector_width=0))
    network, crops = freeze(network, run.performance), _crops(run, batch_size)
    with evaluating(network):
        (template,) = network.mix(network.embed(crops["template"], crops["dynamic_template"]))
    respond = run.performance.graph(network.respond)
    step = partial(respond, template, None, crops["search"], run.config.tracker.adaptation)
    side = run.config.model.search_size
    return Workload(step, network, _parts(network), f"a {side}×{side} search region")


def training(run: Run[Config], batch_size: int) -> Workload:
    config, network = run.config, tune(SiamABC(run.config.model), run.performance)
    model, optimizer = run.prepare(network, build_optimizer(network, config))
    box = config.model.search_size * torch.tensor([0.4, 0.4, 0.2, 0.2], device=run.device)
    batch = _crops(run, batch_size) | {
        "box": box.repeat(batch_size, 1),
        "present": torch.ones(batch_size, dtype=torch.bool, device=run.device),
    }
    step = partial(
        run.performance.graph(update, optimizer), model, optimizer, batch, run.accelerator, config
    )
    return Workload(step, network, _parts(network), "a set of crops", [optimizer])


def _crops(run: Run[Config], batch_size: int) -> dict[str, Tensor]:
    return {
        name: torch.randint(256, (batch_size, side, side, 3), dtype=torch.uint8, device=run.device)
        for name, side in crop_sides(run.config.model).items()
    }


def _parts(network: SiamABC) -> dict[str, nn.Module]:
    return {
        "backbone": network.encoder,
        "neck": network.neck,
        "filtration": network.polarized_self_attention,
        "heads": network.connect_model,
    }

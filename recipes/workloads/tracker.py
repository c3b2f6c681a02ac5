"""The tracker's workloads. Inference is the work for one frame, once the template is known."""

import dataclasses
from functools import partial

import torch
from accelerate.utils import send_to_device
from torch import nn

from recipes.tracker import Config, build_optimizer, update
from recipes.tracking.networks.siamabc import SiamABC, random_crops
from recipes.tracking.performance import optimize, optimize_for_inference
from recipes.workloads import Workload, prepared_update
from toolkit import Run, evaluating


def inference(run: Run[Config], batch_size: int) -> Workload:
    network = SiamABC(dataclasses.replace(run.config.model, projector_width=0))
    network = optimize_for_inference(network, run.performance)
    crops = send_to_device(random_crops(run.config.model, batch_size), run.device)
    with evaluating(network):
        (template,) = network.mix(network.embed(crops["template"], crops["dynamic_template"]))
    track = run.performance.graph(network.track)
    step = partial(track, template, None, crops["search"], run.config.tracker.adaptation)
    side = run.config.model.search_size
    return Workload(step, network, _parts(network), f"a {side}×{side} search region")


def training(run: Run[Config], batch_size: int) -> Workload:
    config, network = run.config, optimize(SiamABC(run.config.model), run.performance)
    box = config.model.search_size * torch.tensor([0.4, 0.4, 0.2, 0.2])
    targets = {"box": box.repeat(batch_size, 1), "present": torch.ones(batch_size).bool()}
    batch = random_crops(config.model, batch_size) | targets
    optimizer = build_optimizer(network, config)
    step = prepared_update(run, update, network, optimizer, batch, config)
    return Workload(step, network, _parts(network), "a set of crops", [optimizer])


def _parts(network: SiamABC) -> dict[str, nn.Module]:
    return {
        "backbone": network.encoder,
        "neck": network.neck,
        "filtration": network.polarized_self_attention,
        "heads": network.connect_model,
    }

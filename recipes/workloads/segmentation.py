"""The segmenter's workloads, on random windows."""

from functools import partial

import torch
from torch import Tensor
from torch.utils.data import default_collate

from recipes.segmentation import Config, build_optimizer, update
from recipes.volumes.data.targets import Targets
from recipes.volumes.loading import build_network
from recipes.volumes.networks.network import draw_noise
from recipes.volumes.performance import optimize, predictor
from recipes.workloads import Workload, prepared_update
from toolkit import Run
from toolkit.data import rng_for

IN_USE = {"compile": False}  # `Segmenter` uses bf16 where that is fast.


def inference(run: Run[Config], batch_size: int) -> Workload:
    network = run.performance.place(build_network(run.config))
    step = partial(predictor(network, run.performance), _windows(run, batch_size))
    return Workload(step, network, dict(network.named_children()), _sample(run.config))


def training(run: Run[Config], batch_size: int) -> Workload:
    config, network = run.config, optimize(build_network(run.config), run.performance)
    targets, rng = Targets(config), rng_for(config.seed, "noise")
    noise = default_collate([draw_noise(config.model, rng) for _ in range(batch_size)])
    classes = torch.randint(len(targets.values), (batch_size, 1, *config.model.window)).byte()
    batch = {"image": _windows(run, batch_size), "classes": classes, "noise": noise}
    optimizer = build_optimizer(network, config)
    step = prepared_update(run, update, network, optimizer, batch, config)
    return Workload(step, network, dict(network.named_children()), _sample(config), [optimizer])


def _windows(run: Run[Config], batch_size: int) -> Tensor:
    return torch.rand(batch_size, run.config.channels, *run.config.model.window, device=run.device)


def _sample(config: Config) -> str:
    return f"a {'×'.join(map(str, config.model.window))} window"

"""The segmenter on random windows."""

from functools import partial

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from torch.utils.data import default_collate

from recipes.segmentation import Config, update
from recipes.volumes.loading import build_network
from recipes.volumes.networks.network import draw_noise
from recipes.volumes.optimizer import build_optimizer
from recipes.volumes.targets import Targets
from recipes.volumes.tuning import predictor, tune
from recipes.workloads import Workload
from toolkit import Run
from toolkit.data import rng_for

__all__ = ["Config", "inference", "training"]


def inference(run: Run[Config], batch_size: int) -> Workload:
    network = run.performance.place(build_network(run.config))
    step = partial(predictor(network, run.performance), _windows(run, batch_size))
    return Workload(step, network, dict(network.named_children()), _sample(run.config))


def training(run: Run[Config], batch_size: int) -> Workload:
    config, network = run.config, tune(build_network(run.config), run.performance)
    model, optimizer = run.prepare(network, build_optimizer(network, config))
    targets, rng = Targets(config), rng_for(config.seed, "noise")
    samples = [
        {
            "classes": torch.randint(len(targets.values), (1, *config.model.window)).byte(),
            "noise": draw_noise(config.model, rng),
        }
        for _ in range(batch_size)
    ]
    batch = send_to_device(default_collate(samples), run.device)
    batch["image"] = _windows(run, batch_size)
    step = partial(
        run.performance.graph(update, optimizer), model, optimizer, batch, run.accelerator, config
    )
    return Workload(step, network, dict(network.named_children()), _sample(config), [optimizer])


def _windows(run: Run[Config], batch_size: int) -> Tensor:
    return torch.rand(batch_size, run.config.channels, *run.config.model.window, device=run.device)


def _sample(config: Config) -> str:
    return f"a {'×'.join(map(str, config.model.window))} window"

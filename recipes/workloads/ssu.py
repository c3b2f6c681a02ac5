"""The workloads of ZITS's structure upsampler, which doubles one map."""

from functools import partial

from recipes.inpainting.data.samples import UpsamplerSamples
from recipes.inpainting.networks.upsampler import StructureUpsampler
from recipes.inpainting.performance import optimize_upsampler
from recipes.ssu import Config, build_optimizer, update
from recipes.workloads import Workload, prepared_update
from recipes.workloads.photos import batch_of, no_lines
from toolkit import Run


def inference(run: Run[Config], batch_size: int) -> Workload:
    network = run.performance.place(StructureUpsampler(run.config.upsampler))
    batch = batch_of(UpsamplerSamples(run.config, no_lines), batch_size, run)
    step = partial(network, batch["input"])
    return Workload(step, network, dict(network.named_children()), _sample(run.config))


def training(run: Run[Config], batch_size: int) -> Workload:
    network = StructureUpsampler(run.config.upsampler)
    optimize_upsampler(network, run.performance)
    optimizer = build_optimizer(network)
    batch = batch_of(UpsamplerSamples(run.config, no_lines), batch_size, run)
    step = prepared_update(run, update, network, optimizer, batch)
    return Workload(step, network, dict(network.named_children()), _sample(run.config), [optimizer])


def _sample(config: Config) -> str:
    return f"a {config.size}×{config.size} map"

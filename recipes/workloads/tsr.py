"""ZITS's structure transformer. Inference is one round; a fill takes five."""

from functools import partial

from torch import Tensor

from recipes.inpainting.networks.transformer import StructureTransformer
from recipes.inpainting.samples import TransformerSamples
from recipes.tsr import Config, build_optimizer, update
from recipes.workloads import Workload
from recipes.workloads.photos import batch_of, generated_holes, no_lines
from toolkit import Run

__all__ = ["Config", "inference", "training"]


def inference(run: Run[Config], batch_size: int) -> Workload:
    network = StructureTransformer(run.config.transformer).to(run.device)
    batch = _batch(run, batch_size)
    step = partial(network, *(batch[key] for key in ("image", "mask", "sketch", "unknown")))
    return Workload(step, network, {"attention blocks": network.blocks}, _sample(run.config))


def training(run: Run[Config], batch_size: int) -> Workload:
    network = StructureTransformer(run.config.transformer)
    model, optimizer = run.prepare(network, build_optimizer(network))
    step = partial(update, model, optimizer, _batch(run, batch_size), run.accelerator)
    parts = {"attention blocks": network.blocks}
    return Workload(step, network, parts, _sample(run.config), [optimizer])


def _batch(run: Run[Config], batch_size: int) -> dict[str, Tensor]:
    samples = TransformerSamples(run.config, generated_holes(run), no_lines, mask_predict_step=0)
    return batch_of(samples, batch_size, run)


def _sample(config: Config) -> str:
    return f"a {config.transformer.size}×{config.transformer.size} sketch"

"""The workloads of ZITS's transformer. Inference takes three rounds, the average in training."""

from functools import partial

from torch import Tensor

from recipes.inpainting.data.samples import TransformerSamples
from recipes.inpainting.networks.transformer import StructureTransformer, complete_structure
from recipes.inpainting.performance import optimize_sampling, optimize_transformer
from recipes.inpainting.structure.guidance import transformer_batch
from recipes.tsr import Config, build_optimizer, update
from recipes.workloads import Workload, prepared_update
from recipes.workloads.photos import batch_of, generated_holes, no_lines
from toolkit import Run

IN_USE: dict = {}  # It runs inside ZITS's training, and so in the training's precision.
_ROUNDS = 3


def inference(run: Run[Config], batch_size: int) -> Workload:
    network = run.performance.place(StructureTransformer(run.config.transformer))
    optimize_sampling(network, run.performance)
    batch = _batch(run, batch_size)
    inputs = batch["image"], batch["mask"], batch["structure"]
    step = partial(complete_structure, network, *inputs, _ROUNDS)
    return Workload(step, network, {"attention blocks": network.blocks}, _sample(run.config))


def training(run: Run[Config], batch_size: int) -> Workload:
    network = StructureTransformer(run.config.transformer)
    optimize_transformer(network, run.performance)
    optimizer = build_optimizer(network)
    step = prepared_update(run, update, network, optimizer, _batch(run, batch_size))
    parts = {"attention blocks": network.blocks}
    return Workload(step, network, parts, _sample(run.config), [optimizer])


def _batch(run: Run[Config], batch_size: int) -> dict[str, Tensor]:
    config = run.config
    samples = TransformerSamples(config, generated_holes(run), no_lines, mask_predict_step=0)
    sigma = config.structure.sigma_at(config.transformer.size)
    return transformer_batch(batch_of(samples, batch_size, run), sigma)


def _sample(config: Config) -> str:
    return f"a {config.transformer.size}×{config.transformer.size} structure map"

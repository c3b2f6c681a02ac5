"""What is done only for speed: memory format, faster layers, compilation and CUDA graphs."""

import dataclasses

from torch import nn

from recipes.inpainting.config import FtrConfig
from recipes.inpainting.losses import DiscriminatorLoss, GeneratorLoss
from recipes.inpainting.model import InpaintingModel
from recipes.inpainting.networks import optimizations
from recipes.inpainting.networks.discriminator import functional_r1_gradient
from recipes.inpainting.networks.encoder import StructureEncoder
from recipes.inpainting.networks.generator import Generator
from recipes.inpainting.networks.layers import FourierBlock
from recipes.inpainting.networks.optimizations import fourier_matrices
from recipes.inpainting.networks.transformer import AxialBlock, GlobalBlock, StructureTransformer
from recipes.inpainting.networks.upsampler import StructureUpsampler
from recipes.inpainting.structure.guidance import StructureRestorer
from toolkit import Run, distributed
from toolkit.performance import Performance

# Beyond this side of the Fourier units' maps, the FFT beats a dense matrix.
_LARGEST_DENSE_SIDE = 40
# From this width on, a generator's time on a CPU goes to its convolutions.
_WIDE = 64


def training_performance(run: Run[FtrConfig]) -> Performance:
    """Return the run's optimisations, less those that do not suit this inpainter."""
    config, performance = run.config, run.performance
    # Channels-last slows wide fp32 convolutions on a CPU, and a CUDA graph needs fixed shapes.
    is_fp32_cpu = run.device.type == "cpu" and performance.precision == "fp32"
    keeps_layout = performance.keeps_layout or (is_fp32_cpu and config.generator.width >= _WIDE)
    graphs = performance.graphs and config.has_fixed_size
    return dataclasses.replace(performance, keeps_layout=keeps_layout, graphs=graphs)


def _uses_gpu_layers(performance: Performance) -> bool:
    """Tell whether to attach the layers of `optimizations.py`. The compiler needs them too."""
    return performance.targets_gpu or performance.compiles


def optimize(
    generator: nn.Module,
    restorer: StructureRestorer | None,
    discriminator: nn.Module | None,
    g_loss: GeneratorLoss,
    d_loss: DiscriminatorLoss,
    run: Run[FtrConfig],
) -> None:
    """Move everything to the device and speed it up for training, in place, before `prepare`."""
    config, performance = run.config, training_performance(run)
    for network in filter(None, (generator, restorer, discriminator)):
        performance.place(network)
    run.performance.place(g_loss)
    if config.losses.perceptual_batch_statistics and config.sync_batch_norm:
        distributed.synchronise_batch_norms(g_loss)
    if not _uses_gpu_layers(performance):
        return

    optimizations.widen_convolutions(generator)
    if restorer:
        optimize_sampling(restorer.transformer, performance)
    if discriminator:
        optimizations.widen_convolutions(discriminator, pad_ends=True)
    if not config.has_fixed_size:
        return

    side = min(config.crop or config.size, config.size) // 8
    if side <= _LARGEST_DENSE_SIDE:
        matrices = (matrix.to(run.device, performance.dtype) for matrix in fourier_matrices(side))
        optimizations.use_fourier_matrices(generator, tuple(matrices))
    # On several processes R1's gradient passes through the shared batch statistics, which
    # takes autograd's double backward, and that cannot be compiled.
    if performance.is_compiled and distributed.world_size() == 1:
        d_loss.r1_gradient = functional_r1_gradient
        performance.compile_regions(d_loss, DiscriminatorLoss)
    performance.compile_regions(g_loss, GeneratorLoss)
    performance.compile_regions(generator, FourierBlock, StructureEncoder)
    for method in ("encode", "decode"):
        performance.compile_regions(generator, Generator, method=method)


def remove_autocast(run: Run[FtrConfig], *networks: nn.Module | None) -> None:
    """Take Accelerate's mixed-precision wrapper off prepared networks.

    The update enters autocast itself, and the wrapper would copy every feature map to fp32.
    Validation then runs in fp32, as `Inpainter` does.
    """
    for network in filter(None, networks):
        run.accelerator.unwrap_model(network, keep_fp32_wrapper=False)


def optimize_for_inference(model: InpaintingModel, performance: Performance) -> InpaintingModel:
    """Move the model to its device. On a CPU, a wide generator also gets faster convolutions."""
    for network in model.networks().values():
        performance.place(network)
    is_wide = model.config.generator.width >= _WIDE
    if performance.device.type == "cpu" and not performance.plain and is_wide:
        generator = model.generator.get_submodule("generator")
        optimizations.widen_convolutions(generator)
        optimizations.use_onednn(generator)
    return model


def optimize_transformer(model: StructureTransformer, performance: Performance) -> None:
    """Place and speed up TSR for its own training."""
    performance.place(model)
    if _uses_gpu_layers(performance):
        optimizations.widen_convolutions(model)
    performance.compile_regions(model, AxialBlock, GlobalBlock)


def optimize_upsampler(model: StructureUpsampler, performance: Performance) -> None:
    """Place and speed up SSU for its own training."""
    performance.compile_regions(performance.place(model), StructureUpsampler)


def optimize_sampling(model: StructureTransformer, performance: Performance) -> None:
    """Speed up the frozen TSR that feeds ZITS. Its batch grows as its maps are phased in."""
    if _uses_gpu_layers(performance):
        optimizations.widen_convolutions(model)
    for block in model.blocks:
        block.forward = performance.compile(block.forward, fixed_shapes=False)  # type: ignore[method-assign]

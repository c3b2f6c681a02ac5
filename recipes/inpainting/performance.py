"""What is done only for speed: memory format, fast forms, compilation and CUDA graphs."""

import dataclasses
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import nn
from torch.optim import Optimizer

from recipes.inpainting.config import FtrConfig
from recipes.inpainting.losses import DiscriminatorLoss, GeneratorLoss
from recipes.inpainting.model import InpaintingModel
from recipes.inpainting.networks import fast_forms
from recipes.inpainting.networks.dft import fourier_matrices
from recipes.inpainting.networks.encoder import StructureEncoder
from recipes.inpainting.networks.fourier import FourierBlock
from recipes.inpainting.networks.generator import Generator
from recipes.inpainting.networks.transformer import AxialBlock, GlobalBlock, StructureTransformer
from recipes.inpainting.networks.upsampler import StructureUpsampler
from recipes.inpainting.networks.winograd import WinogradConvolutions
from toolkit import Run, distributed
from toolkit.performance import Performance

# Beyond this side of the Fourier units' maps, the FFT beats a dense matrix.
_LARGEST_DENSE_SIDE = 40
# From this width on, a generator's time on a CPU goes to its convolutions.
_WIDE = 64


def training_performance(run: Run[FtrConfig]) -> Performance:
    """The run's, but not channels-last where that slows wide convolutions: in fp32 on a CPU."""
    is_fp32_cpu = run.device.type == "cpu" and run.performance.precision == "fp32"
    keeps_layout = is_fp32_cpu and run.config.generator.width >= _WIDE
    return dataclasses.replace(run.performance, keeps_layout=keeps_layout)


def _wants_fast_forms(performance: Performance) -> bool:
    """They are faster on a GPU, and the compiler needs them."""
    return performance.targets_gpu or performance.compiles


def optimize(
    model: InpaintingModel,
    discriminator: nn.Module | None,
    g_loss: GeneratorLoss,
    d_loss: DiscriminatorLoss,
    run: Run[FtrConfig],
) -> None:
    """Move everything to the device and speed it up for training, in place, before `prepare`."""
    config, performance, generator = run.config, training_performance(run), model.generator
    model.place(performance)
    run.performance.place(g_loss)
    if config.losses.perceptual_batch_statistics:
        distributed.synchronise_batch_norms(g_loss)
    if discriminator:
        performance.place(discriminator)
    if not _wants_fast_forms(performance):
        return

    fast_forms.widen_convolutions(generator)
    if model.restorer:
        optimize_sampling(model.restorer.transformer, performance)
    if discriminator:
        fast_forms.widen_convolutions(discriminator, pad_ends=True)
        # On several processes R1's gradient passes through the shared batch statistics, which
        # takes autograd's double backward, and that cannot be compiled.
        can_compile = distributed.world_size() == 1 and (
            not config.losses.r1 or fast_forms.use_explicit_r1_gradient(discriminator)
        )
        if can_compile and config.has_fixed_size:
            performance.compile_regions(d_loss, DiscriminatorLoss)
    if not config.has_fixed_size:
        return

    side = min(config.crop or config.size, config.size) // 8
    if side <= _LARGEST_DENSE_SIDE:
        matrices = (matrix.to(run.device, performance.dtype) for matrix in fourier_matrices(side))
        fast_forms.use_fourier_matrices(generator, tuple(matrices))
    performance.compile_regions(g_loss, GeneratorLoss)
    performance.compile_regions(generator, FourierBlock, StructureEncoder)
    for method in ("encode", "decode"):
        performance.compile_regions(generator, Generator, method=method)


def optimize_update(update: partial, run: Run[FtrConfig]) -> Callable[..., Any]:
    """`update`, bound to its prepared networks and optimisers, as a CUDA graph where it can be."""
    for network in (value for value in update.args if isinstance(value, nn.Module)):
        # `update` enters autocast itself, and Accelerate's wrapper would copy each feature to fp32.
        run.accelerator.unwrap_model(network, keep_fp32_wrapper=False)
    optimizers = (value for value in update.args if isinstance(value, Optimizer))
    return run.performance.graph(update, *optimizers) if run.config.has_fixed_size else update


def optimize_for_inference(model: InpaintingModel, performance: Performance) -> InpaintingModel:
    """Move the model to its device. On a CPU, a wide generator also gets faster convolutions."""
    model.place(performance)
    is_wide = model.config.generator.width >= _WIDE
    if performance.device.type == "cpu" and not performance.plain and is_wide:
        fast_forms.widen_convolutions(model.generator.get_submodule("generator"))
        model.generator.forward = MethodType(_forward_by_winograd, model.generator)  # type: ignore[method-assign]
    return model


def _forward_by_winograd(generator: nn.Module, *args: Any) -> Any:
    with WinogradConvolutions():
        return type(generator).forward(generator, *args)


def optimize_transformer(model: StructureTransformer, performance: Performance) -> None:
    """Place and speed up TSR for its own training."""
    performance.place(model)
    if _wants_fast_forms(performance):
        fast_forms.widen_convolutions(model)
    performance.compile_regions(model, AxialBlock, GlobalBlock)


def optimize_upsampler(model: StructureUpsampler, performance: Performance) -> None:
    """Place and speed up SSU for its own training."""
    performance.compile_regions(performance.place(model), StructureUpsampler)


def optimize_sampling(model: StructureTransformer, performance: Performance) -> None:
    """Speed up the frozen TSR that feeds ZITS. Its batch grows as its maps are phased in."""
    if _wants_fast_forms(performance):
        fast_forms.widen_convolutions(model)
    for block in model.blocks:
        block.forward = performance.compile(block.forward, fixed_shapes=False)  # type: ignore[method-assign]

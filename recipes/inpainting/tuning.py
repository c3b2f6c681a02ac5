"""Switching the networks to their fast forms, which compute the same things."""

import dataclasses

from torch import nn

from recipes.inpainting.networks.discriminator import Discriminator
from recipes.inpainting.networks.encoder import StructureEncoder
from recipes.inpainting.networks.fourier import FourierBlock, FourierUnit, fourier_matrices
from recipes.inpainting.networks.generator import Generator
from recipes.inpainting.networks.layers import ThinConv
from recipes.inpainting.networks.painter import Painter
from recipes.inpainting.networks.shapes import GeneratorShape
from recipes.inpainting.networks.transformer import AxialBlock, GlobalBlock, StructureTransformer
from recipes.inpainting.networks.upsampler import StructureUpsampler
from toolkit.performance import Performance

# Beyond this side of the Fourier units' maps, the FFT beats a dense matrix.
_LARGEST_DENSE_SIDE = 40


def for_training(tuning: Performance, shape: GeneratorShape) -> Performance:
    """In fp32 on a CPU, the gradients of wide 3×3 convolutions are slower channels-last."""
    is_slower = tuning.device.type == "cpu" and tuning.precision == "fp32" and shape.width >= 64
    return dataclasses.replace(tuning, keeps_layout=is_slower)


def _wants_rewrites(tuning: Performance) -> bool:
    """They pay on a GPU, and the compiler needs them."""
    return tuning.uses_graphs or tuning.compiles


def widen(network: nn.Module, tuning: Performance) -> None:
    """Give thin convolutions the shapes that tensor cores, and the compiler, want."""
    for module in network.modules() if _wants_rewrites(tuning) else ():
        if isinstance(module, ThinConv | Discriminator):
            module.widened = True


def tune_painter(painter: Painter, side: int, tuning: Performance) -> None:
    """For training on pictures of this one side."""
    if _wants_rewrites(tuning) and side // 8 <= _LARGEST_DENSE_SIDE:
        forward, inverse = (
            one.to(tuning.device, tuning.dtype) for one in fourier_matrices(side // 8)
        )
        for module in painter.modules():
            if isinstance(module, FourierUnit):
                module.matrices = forward, inverse
    tuning.compile_regions(painter, FourierBlock, StructureEncoder)
    for method in ("encode", "decode"):
        tuning.compile_regions(painter, Generator, method=method)


def tune_transformer(
    transformer: StructureTransformer, tuning: Performance
) -> StructureTransformer:
    """For its own training."""
    widen(tuning.place(transformer), tuning)
    tuning.compile_regions(transformer, AxialBlock, GlobalBlock)
    return transformer


def tune_upsampler(upsampler: StructureUpsampler, tuning: Performance) -> StructureUpsampler:
    """For its own training."""
    tuning.compile_regions(tuning.place(upsampler), StructureUpsampler)
    return upsampler


def tune_sampling(transformer: StructureTransformer, tuning: Performance) -> None:
    """For the frozen one that feeds ZITS, whose batch grows as its sketches are phased in."""
    for block in transformer.blocks:
        block.forward = tuning.compile(block.forward, fixed_shapes=False)  # type: ignore[method-assign]

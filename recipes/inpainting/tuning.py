"""Switching the networks to their fast forms, which compute the same things."""

import torch
from torch import nn

from recipes.inpainting.networks.discriminator import Discriminator
from recipes.inpainting.networks.encoder import StructureEncoder
from recipes.inpainting.networks.fourier import FourierBlock, FourierUnit, fourier_matrices
from recipes.inpainting.networks.generator import Generator
from recipes.inpainting.networks.layers import ThinConv
from toolkit.tuning import compile_region

# Beyond this side of the Fourier units' maps, the FFT beats a dense matrix.
_LARGEST_DENSE_SIDE = 40


def widen(network: nn.Module) -> None:
    for module in network.modules():
        if isinstance(module, ThinConv | Discriminator):
            module.widened = True


def use_fourier_matrices(network: nn.Module, side: int, dtype: torch.dtype) -> None:
    """For training on pictures of this one side."""
    if side // 8 > _LARGEST_DENSE_SIDE:
        return
    device = next(network.parameters()).device
    forward, inverse = (matrix.to(device, dtype) for matrix in fourier_matrices(side // 8))
    for module in network.modules():
        if isinstance(module, FourierUnit):
            module.matrices = forward, inverse


def compile_regions(network: nn.Module) -> None:
    """One block's code serves all the blocks, so this takes a fraction of compiling the whole."""
    for module in network.modules():
        if isinstance(module, FourierBlock | StructureEncoder):
            compile_region(module)
        elif isinstance(module, Generator):
            compile_region(module, "encode")
            compile_region(module, "decode")

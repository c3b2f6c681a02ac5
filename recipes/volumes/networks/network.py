"""The whole network with its token completion, its training noise, and its optimiser groups."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from recipes.volumes.config import Config, ModelConfig
from recipes.volumes.networks.decoder import Decoder
from recipes.volumes.networks.encoder import (
    NORM_EPSILON,
    Block,
    DenseEncoder,
    Group,
    SparseEncoder,
    take,
)

_EMBEDDINGS = ("encoder.cls_token", "encoder.pos_embed")


class Network(nn.Module):
    """The segmenter. It maps windows `[batch, channels, x, y, z]` to logits of that size."""

    def __init__(self, config: ModelConfig, channels: int, outputs: int) -> None:
        super().__init__()
        self.config = config
        self.encoder: DenseEncoder | SparseEncoder
        if config.is_sparse:
            self.encoder = SparseEncoder(config, channels)
            self.completion = Completion(config)
        else:
            self.encoder = DenseEncoder(config, channels)
        self.decoder = Decoder(config, channels, outputs)

    def forward(
        self, image: Tensor, branch_scales: Tensor | None = None, gumbel: Tensor | None = None
    ) -> Tensor:
        if not self.config.is_sparse:
            return self.decoder(image, self.encoder(image, branch_scales))
        completed = self.completion(self.encoder(image, branch_scales, gumbel))
        return self.decoder(image, [completed] * self.config.decoder_levels)

    def exit_stages(self, image: Tensor) -> Tensor:
        """Return the stage that pruned each patch, `[batch, *grid]`. Survivors get the count."""
        stages = image.new_zeros(len(image), self.config.token_counts[0], dtype=torch.long)
        for stage, group in enumerate(self.encoder(image)):
            stages.scatter_(1, group.patches, stage)
        return stages.unflatten(1, self.config.grid)


def sincos_table(grid: Sequence[int], width: int) -> Tensor:
    """Return `[1, 1 + cells, width]`: zeros for the class token, then waves of x, y and z."""
    frequencies = 10000 ** -(torch.arange(width // 6, dtype=torch.float64) / (width // 6))
    angles = torch.cartesian_prod(*map(torch.arange, grid))[..., None] * frequencies
    table = rearrange([angles.sin(), angles.cos()], "wave cell xyz f -> 1 cell (xyz wave f)")
    return F.pad(table.float(), (0, 0, 1, 0))


class Completion(nn.Module):
    """Multi-layer token assembly, which turns the encoder's groups into one token per patch."""

    pos_embed: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, groups = config.completion_width, range(len(config.prune_after) + 1)
        self.in_linears = nn.ModuleList(nn.Linear(config.width, width) for _ in groups)
        self.layer_tokens = nn.ParameterList(torch.zeros(1, 1, width) for _ in groups)
        self.register_buffer("pos_embed", sincos_table(config.grid, width))
        self.blocks = nn.Sequential(
            *(Block(width, config.completion_heads) for _ in range(config.completion_depth))
        )
        self.out_norm = nn.LayerNorm(width, NORM_EPSILON)
        self.out_linear = nn.Linear(width, config.width)

    def assemble(self, groups: Sequence[Group]) -> Tensor:
        """Put the tokens back in grid order, each with a learned embedding of its stage."""
        marked = [
            linear(group.tokens) + mark
            for group, linear, mark in zip(groups, self.in_linears, self.layer_tokens, strict=True)
        ]
        *pruned, survivors = (group.patches for group in groups)
        # Position −1 sorts the class token, the first of the last group, to the front.
        positions = torch.cat([*pruned, F.pad(survivors, (1, 0), value=-1)], 1)
        return take(torch.cat(marked, 1), positions.argsort(1)) + self.pos_embed

    def forward(self, groups: Sequence[Group]) -> Tensor:
        return self.out_linear(self.out_norm(self.blocks(self.assemble(groups))))[:, 1:]


def draw_noise(config: ModelConfig, rng: np.random.Generator) -> dict[str, Tensor]:
    """Draw one sample's random arguments to `Network`.

    Stochastic depth and Gumbel noise are drawn in the data loader, from the sample's generator,
    so that they do not depend on the number of processes.
    """
    noise = {}
    if config.drop_path:
        survival = 1 - np.linspace(0, config.drop_path, config.depth)[:, None]
        noise["branch_scales"] = (rng.random((config.depth, 2)) < survival) / survival
    if config.is_sparse and config.gumbel_noise:
        noise["gumbel"] = rng.gumbel(size=(len(config.prune_after), config.token_counts[0]))
    return {name: torch.from_numpy(values).float() for name, values in noise.items()}


def parameter_groups(network: nn.Module, config: Config) -> list[dict]:
    """Group the parameters for layer-wise decay, in which layers near the input learn slowly.

    A group's `rate_scale` multiplies the learning rate, and checkpoints store it under that key.
    Biases, norms and embeddings get no weight decay.
    """
    groups: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in network.named_parameters():
        decays = parameter.ndim > 1 and name not in _EMBEDDINGS
        scale = config.layer_decay ** _layers_above(name, config.model.depth)
        groups[scale, config.weight_decay * decays].append(parameter)
    return [
        {"params": parameters, "rate_scale": scale, "weight_decay": decay}
        for (scale, decay), parameters in groups.items()
    ]


def _layers_above(name: str, depth: int) -> int:
    if name.startswith((*_EMBEDDINGS, "encoder.patch_embed")):
        return depth + 1
    block = re.match(r"encoder\.blocks\.(\d+)", name)
    return depth - int(block[1]) if block else 0

"""Multi-layer token assembly: rebuilds the full grid from tokens pruned at different depths."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from recipes.volumes.config import ModelConfig
from recipes.volumes.networks.encoder import Group, take
from recipes.volumes.networks.transformer import NORM_EPSILON, Block


def sincos_table(grid: Sequence[int], width: int) -> Tensor:
    """`[1, 1 + cells, width]`: zeros for the class token, then sines and cosines of x, y and z."""
    frequencies = 10000 ** -(torch.arange(width // 6, dtype=torch.float64) / (width // 6))
    angles = torch.cartesian_prod(*map(torch.arange, grid))[..., None] * frequencies
    table = rearrange([angles.sin(), angles.cos()], "wave cell xyz f -> 1 cell (xyz wave f)")
    return F.pad(table.float(), (0, 0, 1, 0))


class Completion(nn.Module):
    """Turns the sparse encoder's groups into one token per patch, `[batch, patches, width]`."""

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

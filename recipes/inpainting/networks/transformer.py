"""TSR, ZITS's transformer, which continues edges and lines into the hole."""

from collections.abc import Callable

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from recipes.inpainting.networks.layers import conv7x7
from recipes.inpainting.networks.shapes import TransformerShape


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.key, self.query, self.value, self.proj = (nn.Linear(width, width) for _ in range(4))

    def forward(self, tokens: Tensor, bias: Tensor | None = None) -> Tensor:
        query, key, value = (
            rearrange(project(tokens), "b n (head c) -> b head n c", head=self.heads)
            for project in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(query, key, value, bias)
        return self.proj(rearrange(mixed, "b head n c -> b n (head c)"))


class OffsetBias(nn.Module):
    """A learned score for each head and each offset between two tokens of a row or column."""

    def __init__(self, heads: int, side: int) -> None:
        super().__init__()
        self.side = side
        self.weight = nn.Parameter(torch.randn(heads, 2 * side - 1) * 0.02)

    def forward(self) -> Tensor:
        places = torch.arange(self.side, device=self.weight.device)
        return self.weight[None, :, places - places[:, None] + self.side - 1]


class QuickGelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(1.702 * x)


def _mlp(width: int, activation: nn.Module) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, 4 * width), activation, nn.Linear(4 * width, width))


class AxialBlock(nn.Module):
    """Axial attention. As in the published weights, "row" runs down columns, and "col" across."""

    def __init__(self, width: int, heads: int, side: int) -> None:
        super().__init__()
        self.rln1, self.cln1, self.ln2 = (nn.LayerNorm(width, eps=1e-4) for _ in range(3))
        self.attn_row, self.attn_col = Attention(width, heads), Attention(width, heads)
        self.ff = _mlp(width, nn.GELU())
        self.row_rel_pos_bias, self.col_rel_pos_bias = (OffsetBias(heads, side) for _ in range(2))

    def forward(self, grid: Tensor) -> Tensor:
        columns = rearrange(self.rln1(grid), "b h w c -> (b w) h c")
        rows = rearrange(self.cln1(grid), "b h w c -> (b h) w c")
        down = self.attn_row(columns, self.row_rel_pos_bias())
        across = self.attn_col(rows, self.col_rel_pos_bias())
        grid = grid + rearrange(down, "(b w) h c -> b h w c", b=len(grid)) + across.view_as(grid)
        return grid + self.ff(self.ln2(grid))


class GlobalBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.ln1, self.ln2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = Attention(width, heads)
        self.mlp = _mlp(width, QuickGelu())

    def forward(self, grid: Tensor) -> Tensor:
        grid = grid + self.attn(self.ln1(grid).flatten(1, 2)).view_as(grid)
        return grid + self.mlp(self.ln2(grid))


class StructureTransformer(nn.Module):
    def __init__(self, shape: TransformerShape) -> None:
        super().__init__()
        self.shape = shape
        width, heads, side = shape.width, shape.heads, shape.size // 8
        self.pos_emb = nn.Parameter(torch.zeros(1, side * side, width))
        self.conv1 = conv7x7(6, width // 4)
        self.conv2 = nn.Conv2d(width // 4, width // 2, 4, 2, 1)
        self.conv3 = nn.Conv2d(width // 2, width, 4, 2, 1)
        self.conv4 = nn.Conv2d(width, width, 4, 2, 1)
        self.blocks = nn.Sequential(
            *(
                GlobalBlock(width, heads) if layer % 2 else AxialBlock(width, heads, side)
                for layer in range(shape.layers)
            )
        )
        self.ln_f = nn.LayerNorm(width)
        self.convt1 = nn.ConvTranspose2d(width, width, 4, 2, 1)
        self.convt2 = nn.ConvTranspose2d(width, width // 2, 4, 2, 1)
        self.convt3 = nn.ConvTranspose2d(width // 2, width // 4, 4, 2, 1)
        self.convt4 = conv7x7(width // 4, 2)
        # The paper's 0.02 suits its width of 256. Through narrower layers the signal would vanish.
        std = 0.02 * (256 / width) ** 0.5
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Conv2d | nn.ConvTranspose2d):
                nn.init.normal_(module.weight, std=std)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)

    def forward(self, image: Tensor, hole: Tensor, structure: Tensor, unknown: Tensor) -> Tensor:
        """Return logits for the structure maps, whose two channels are edges and lines.

        The image, in [0, 1], is hidden in `hole`, and the maps in `unknown`, a part of the hole.
        """
        x = torch.cat([(2 * image - 1) * (1 - hole), structure * (1 - unknown), unknown], 1)
        for conv in (self.conv1, self.conv2, self.conv3, self.conv4):
            x = F.relu(conv(x))
        grid = rearrange(x, "b c h w -> b h w c")
        grid = self.ln_f(self.blocks(grid + self.pos_emb.view(grid.shape[1:])))
        x = rearrange(grid, "b h w c -> b c h w")
        for conv_t in (self.convt1, self.convt2, self.convt3):
            x = F.relu(conv_t(x))
        return self.convt4(x)


@torch.no_grad()
def complete_structure(
    transformer: Callable[..., Tensor],
    image: Tensor,
    hole: Tensor,
    structure: Tensor,
    rounds: int,
    unknown: Tensor | None = None,
) -> Tensor:
    """Fill the maps' hole, or its `unknown` part. Each round fixes the most confident pixels."""
    unknown = hole if unknown is None else unknown
    structure = structure * (1 - unknown)
    places = torch.arange(hole[0].numel(), device=hole.device)
    for number in range(1, rounds + 1):
        logits = transformer(image, hole, structure, unknown).float()
        edge, line = torch.sigmoid(logits[:, :1]), torch.sigmoid(4 * (logits[:, 1:] + 0.05))
        confidence = torch.maximum(1 - edge, edge + 0.5) + torch.maximum(1 - line, line + 0.5)
        order = (confidence * unknown).flatten(1).argsort(dim=1, descending=True, stable=True)
        quota = unknown.flatten(1).sum(1, keepdim=True).long() * number // rounds
        chosen = torch.zeros_like(order, dtype=hole.dtype)
        chosen = chosen.scatter(1, order, (places < quota).to(hole.dtype)).view_as(hole)
        structure = structure + chosen * torch.cat([(edge >= 0.25).to(line.dtype), line], 1)
        unknown = unknown - chosen
    return structure

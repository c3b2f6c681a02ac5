"""The transformer block that the encoder and the completion share."""

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

NORM_EPSILON = 1e-6


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        qkv = rearrange(self.qkv(tokens), "b n (qkv h d) -> qkv b h n d", qkv=3, h=self.heads)
        attended = F.scaled_dot_product_attention(*qkv.unbind())
        return self.proj(rearrange(attended, "b h n d -> b n (h d)"))


class Block(nn.Module):
    """A pre-norm transformer block."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, NORM_EPSILON)
        self.attn = Attention(width, heads)
        self.norm2 = nn.LayerNorm(width, NORM_EPSILON)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, tokens: Tensor, branch_scales: Tensor | None = None) -> Tensor:
        """`branch_scales`, `[batch, 2]`, is stochastic depth: a factor on each of the branches."""
        for number, (norm, branch) in enumerate([(self.norm1, self.attn), (self.norm2, self.mlp)]):
            change = branch(norm(tokens))
            if branch_scales is not None:
                change = change * branch_scales[:, number, None, None]
            tokens = tokens + change
        return tokens

"""A 3-D vision transformer, dense or with learned top-K pruning of its tokens."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from recipes.volumes.config import ModelConfig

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
        hidden = 4 * width
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))

    def forward(self, tokens: Tensor, branch_scales: Tensor | None = None) -> Tensor:
        """Apply the block. `branch_scales`, `[batch, 2]`, scales its branches for drop path."""
        for number, (norm, branch) in enumerate([(self.norm1, self.attn), (self.norm2, self.mlp)]):
            change = branch(norm(tokens))
            if branch_scales is not None:
                change = change * branch_scales[:, number, None, None]
            tokens = tokens + change
        return tokens


class Group(NamedTuple):
    """The tokens that one stage pruned, or those that were kept to the end."""

    tokens: Tensor
    """`[batch, count, width]`. In the last group the class token comes first."""
    patches: Tensor
    """`[batch, count]`: each patch token's position in the flattened grid."""


class _Encoder(nn.Module):
    def __init__(self, config: ModelConfig, channels: int) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.patch_embed = nn.Conv3d(channels, width, config.patch, config.patch)
        self.cls_token = nn.Parameter(torch.empty(1, 1, width))
        self.pos_embed = nn.Parameter(torch.empty(1, 1 + config.token_counts[0], width))
        self.blocks = nn.ModuleList(Block(width, config.heads) for _ in range(config.depth))
        self.norm = nn.LayerNorm(width, NORM_EPSILON)

    def embed(self, image: Tensor) -> Tensor:
        patches = rearrange(self.patch_embed(image), "b d x y z -> b (x y z) d")
        cls_token = self.cls_token.expand(image.shape[0], -1, -1)
        return torch.cat([cls_token, patches], 1) + self.pos_embed

    def linears(self) -> list[nn.Linear]:
        return [module for module in self.modules() if isinstance(module, nn.Linear)]


class DenseEncoder(_Encoder):
    """An encoder that returns the tokens at evenly spaced depths, one set per decoder level."""

    def __init__(self, config: ModelConfig, channels: int) -> None:
        super().__init__(config, channels)
        levels = config.decoder_levels
        self.taps = [config.depth * level // levels for level in range(1, levels)]
        for embedding in (self.cls_token, self.pos_embed):
            nn.init.trunc_normal_(embedding, std=0.02, a=-0.02, b=0.02)
        for linear in self.linears():
            nn.init.xavier_uniform_(linear.weight)
            nn.init.zeros_(linear.bias)

    def forward(self, image: Tensor, branch_scales: Tensor | None = None) -> list[Tensor]:
        tokens, tapped = self.embed(image), []
        for number, block in enumerate(self.blocks):
            tokens = block(tokens, None if branch_scales is None else branch_scales[:, number])
            tapped += [tokens] * self.taps.count(number)
        return [level[:, 1:] for level in (*tapped, self.norm(tokens))]


class Scorer(nn.Module):
    """A network that gives each token's log-probability of being kept.

    It sees the token's own features, and their mean over all tokens.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.in_mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU())
        self.out_mlp = nn.Sequential(
            *(nn.Linear(width, width // 2), nn.GELU()),
            *(nn.Linear(width // 2, width // 4), nn.GELU()),
            nn.Linear(width // 4, 1),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        local, shared = self.in_mlp(tokens).chunk(2, -1)
        context = shared.mean(1, keepdim=True).expand_as(local)
        logits = self.out_mlp(torch.cat([local, context], -1))
        return F.logsigmoid(logits.squeeze(-1).to(tokens.dtype))


class SparseEncoder(_Encoder):
    """An encoder that returns a group for each pruning stage, and a last one for the survivors.

    The number of tokens that a stage prunes is fixed, so every shape is static.
    """

    def __init__(self, config: ModelConfig, channels: int) -> None:
        super().__init__(config, channels)
        width, stages = config.width, len(config.prune_after)
        self.keep = config.token_counts[1:]
        scorers = 1 if config.share_scorer else stages
        self.scorers = nn.ModuleList(Scorer(width) for _ in range(scorers))
        self.exit_norms = nn.ModuleList(nn.LayerNorm(width, NORM_EPSILON) for _ in range(stages))
        nn.init.normal_(self.cls_token, std=1e-6)
        nn.init.normal_(self.pos_embed, std=0.02)
        for linear in self.linears():
            nn.init.normal_(linear.weight, std=0.02)
            nn.init.zeros_(linear.bias)

    def forward(
        self, image: Tensor, branch_scales: Tensor | None = None, gumbel: Tensor | None = None
    ) -> list[Group]:
        """Encode `image`. The noise `gumbel`, `[batch, stage, patch]`, is added to the scores."""
        tokens = self.embed(image)
        patches = torch.arange(tokens.shape[1] - 1, device=image.device).expand(image.shape[0], -1)
        gates = torch.ones_like(patches, dtype=tokens.dtype)
        groups: list[Group] = []
        for number, block in enumerate(self.blocks):
            tokens = block(tokens, None if branch_scales is None else branch_scales[:, number])
            if number not in self.config.prune_after:
                continue
            stage, cls_token, tokens = len(groups), tokens[:, :1], tokens[:, 1:]
            scores = self.scorers[stage % len(self.scorers)](tokens)
            if gumbel is not None:
                scores = scores + gumbel[:, stage].gather(1, patches)
            scores, ranking = scores.sort(1, descending=True)
            tokens, patches = take(tokens, ranking), patches.gather(1, ranking)
            keep = self.keep[stage]
            if self.training:
                gates = gates.gather(1, ranking) * self._straight_through(scores, keep)
                tokens, gates = tokens * gates[..., None], gates[:, :keep]
            groups.append(Group(self.exit_norms[stage](tokens[:, keep:]), patches[:, keep:]))
            tokens, patches = torch.cat([cls_token, tokens[:, :keep]], 1), patches[:, :keep]
        return [*groups, Group(self.norm(tokens), patches)]

    def _straight_through(self, ranked_scores: Tensor, keep: int) -> Tensor:
        """Return gates of 1 with the softmax's gradient: positive if kept, negative if pruned."""
        soft = (ranked_scores / self.config.temperature).softmax(1)
        zeros = soft - soft.detach()
        return torch.cat([1 + zeros[:, :keep], 1 - zeros[:, keep:]], 1)


def take(tokens: Tensor, indices: Tensor) -> Tensor:
    """Gather `[batch, count, width]` tokens by `[batch, count]` indices."""
    return tokens.gather(1, indices[..., None].expand(-1, -1, tokens.shape[-1]))

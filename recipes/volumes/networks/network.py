"""The whole network, and the random inputs that it trains with."""

import numpy as np
import torch
from torch import Tensor, nn

from recipes.volumes.config import ModelConfig
from recipes.volumes.networks.completion import Completion
from recipes.volumes.networks.decoder import Decoder
from recipes.volumes.networks.encoder import DenseEncoder, SparseEncoder


class Network(nn.Module):
    """Logits `[batch, outputs, x, y, z]` for windows `[batch, channels, x, y, z]`."""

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
        """`[batch, *grid]`: the stage that pruned each patch. Kept patches get the stage count."""
        stages = image.new_zeros(len(image), self.config.token_counts[0], dtype=torch.long)
        for stage, group in enumerate(self.encoder(image)):
            stages.scatter_(1, group.patches, stage)
        return stages.unflatten(1, self.config.grid)


def draw_noise(config: ModelConfig, rng: np.random.Generator) -> dict[str, Tensor]:
    """One sample's random arguments to `Network`.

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

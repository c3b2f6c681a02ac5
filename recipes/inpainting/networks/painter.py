"""The trained part of an inpainter."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from recipes.inpainting.networks.encoder import StructureEncoder
from recipes.inpainting.networks.generator import Generator


class Painter(nn.Module):
    """LaMa's generator, alone or, for ZITS, guided by the structure encoder."""

    def __init__(self, generator: Generator, encoder: StructureEncoder | None) -> None:
        super().__init__()
        self.generator, self.encoder = generator, encoder

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        """Needs `image` and `mask`; with an encoder, `sketch`, `distance` and `direction` too."""
        image, mask = batch["image"], batch["mask"]
        if self.encoder is None:
            return self.generator(image, mask)
        guidance = self.encoder(batch["sketch"], mask, batch["distance"], batch["direction"])
        return self.generator(image, mask, guidance)

    @torch.no_grad()
    def follow(self, leader: nn.Module, decay: float, step: int) -> None:
        """Move this copy towards `leader`, as an exponential average that forgets early steps."""
        own, theirs = (
            [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
            for module in (self, leader)
        )
        torch._foreach_lerp_(own, theirs, 1 - min(decay, step / (step + 9)))

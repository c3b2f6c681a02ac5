"""An inpainter's networks, and one pass of them over pictures that they can take whole."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from einops import rearrange
from torch import nn

from recipes.inpainting.config import FtrConfig
from recipes.inpainting.hole_encoding import encode_holes, square_hole
from recipes.inpainting.networks.encoder import StructureEncoder
from recipes.inpainting.networks.generator import Generator
from recipes.inpainting.networks.painter import Painter
from recipes.inpainting.pretrained import Pretrained
from recipes.inpainting.samples import to_floats
from recipes.inpainting.structure import Structure
from toolkit import evaluating
from toolkit.performance import Performance


@dataclass
class Model:
    config: FtrConfig
    painter: Painter
    structure: Structure | None

    @classmethod
    def build(cls, config: FtrConfig) -> "Model":
        generator = Generator(config.generator)
        if config.lama:
            return cls(config, Painter(generator, None), None)
        encoder = StructureEncoder(config.encoder, config.generator.width)
        return cls(config, Painter(generator, encoder), Structure(config))

    def parts(self) -> dict[str, nn.Module]:
        """The networks by role, as checkpoints name them."""
        frozen = self.structure.named_children() if self.structure else ()
        return dict((*self.painter.named_children(), *frozen))

    def load(self, given: Mapping[str, Pretrained]) -> None:
        for role, network in self.parts().items():
            if role in given:
                given[role].load_into(network)

    def place(self, tuning: Performance) -> "Model":
        for network in self.parts().values():
            tuning.place(network)
        return self

    def fill(self, rgbs: np.ndarray, holes: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Fill uint8 `[batch, height, width, 3]` pictures whose sides divide by 8.

        Returns them and, for ZITS, the sketches that guided it. Nothing in a hole is read.
        """
        rgbs = rgbs * ~holes[..., None]
        device = next(self.painter.parameters()).device
        batch = painter_inputs(self.config, device, image=rgbs, mask=holes)
        with evaluating(self.painter) as painter:
            if self.structure:
                batch["sketch"] = self.structure.restore(rgbs, holes)
            filled = np.where(holes[..., None], to_uint8(painter(batch)), rgbs)
        return filled, to_uint8(batch["sketch"]) if self.structure else None


def painter_inputs(
    config: FtrConfig, device: torch.device, **maps: np.ndarray
) -> dict[str, torch.Tensor]:
    """Batches of uint8 maps as floats, with the encoding of their `mask` for ZITS.

    They have the default layout, and a convolution takes on that of its weights.
    """
    if not config.lama:
        maps["square"] = np.stack([square_hole(hole) for hole in maps["mask"]])
    batch = {key: torch.from_numpy(one).to(device) for key, one in maps.items()}
    batch = to_floats(batch, torch.contiguous_format)
    if not config.lama:
        batch |= encode_holes(batch["mask"], batch.pop("square"), config.encoder.distances)
    return batch


def to_uint8(maps: torch.Tensor) -> np.ndarray:
    return rearrange((maps.float() * 255).round().byte(), "b c h w -> b h w c").cpu().numpy()

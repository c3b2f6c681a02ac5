"""An inpainter's networks, and one pass of them over pictures that they can take whole."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from einops import rearrange
from torch import nn

from recipes.inpainting.config import FtrConfig
from recipes.inpainting.hole_encoding import encode_hole
from recipes.inpainting.networks.encoder import StructureEncoder
from recipes.inpainting.networks.generator import Generator
from recipes.inpainting.networks.painter import Painter
from recipes.inpainting.pretrained import Pretrained
from recipes.inpainting.samples import to_floats
from recipes.inpainting.structure import Structure
from toolkit import evaluating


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

    def to(
        self, device: torch.device, layout: torch.memory_format = torch.channels_last
    ) -> "Model":
        for network in self.parts().values():
            network.to(device, memory_format=layout)  # type: ignore[call-overload]
        return self

    def fill(self, rgbs: np.ndarray, holes: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Fill uint8 `[batch, height, width, 3]` pictures whose sides divide by 8.

        Returns them and, for ZITS, the sketches that guided it. Nothing in a hole is read.
        """
        rgbs = rgbs * ~holes[..., None]
        inputs = {"image": rgbs, "mask": holes}
        if self.structure:
            encoded = (encode_hole(hole, self.config.encoder.distances) for hole in holes)
            inputs["distance"], inputs["direction"] = map(np.stack, zip(*encoded, strict=True))
        device = next(self.painter.parameters()).device
        batch = to_floats({key: torch.from_numpy(one).to(device) for key, one in inputs.items()})
        with evaluating(self.painter) as painter:
            if self.structure:
                batch["sketch"] = self.structure.restore(rgbs, holes)
            filled = np.where(holes[..., None], to_uint8(painter(batch)), rgbs)
        return filled, to_uint8(batch["sketch"]) if self.structure else None


def to_uint8(maps: torch.Tensor) -> np.ndarray:
    return rearrange((maps.float() * 255).round().byte(), "b c h w -> b h w c").cpu().numpy()

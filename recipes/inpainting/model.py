"""An inpainter's networks, and one pass of them over images that they can take whole."""

import inspect
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from recipes.inpainting.config import FtrConfig
from recipes.inpainting.networks.encoder import StructureEncoder
from recipes.inpainting.networks.generator import Generator, GuidedGenerator
from recipes.inpainting.networks.tensors import to_floats, to_uint8
from recipes.inpainting.structure.hole_encoding import encode_holes, square_hole
from recipes.inpainting.structure.restorer import StructureRestorer
from toolkit import UserError, evaluating, require
from toolkit.config import import_user_callable
from toolkit.performance import Performance


@dataclass
class InpaintingModel:
    """LaMa, or ZITS with its frozen `restorer`. It holds no wrapper of DDP's."""

    config: FtrConfig
    generator: nn.Module
    """A `GuidedGenerator`, or its EMA copy."""
    restorer: StructureRestorer | None

    @classmethod
    def build(cls, config: FtrConfig) -> "InpaintingModel":
        """With fresh weights. It imports `generator.factory`, so that must come from the user."""
        factory = config.generator.factory
        generator = (import_user_callable(factory, "the generator") if factory else Generator)(
            config.generator
        )
        require(isinstance(generator, nn.Module), f"the generator {factory} is no torch.nn.Module")
        if config.lama:
            return cls(config, GuidedGenerator(generator, None), None)
        try:
            inspect.signature(generator.forward).bind("image", "mask", "guidance")
        except TypeError:
            raise UserError(
                "ZITS calls its generator as (image, mask, guidance); take all three, or add --lama"
            ) from None
        encoder = StructureEncoder(config.encoder, config.generator.width)
        return cls(config, GuidedGenerator(generator, encoder), StructureRestorer(config))

    def networks(self) -> dict[str, nn.Module]:
        """The networks by role, as checkpoints name them."""
        frozen = self.restorer.named_children() if self.restorer else ()
        return dict((*self.generator.named_children(), *frozen))

    def place(self, performance: Performance) -> "InpaintingModel":
        for network in self.networks().values():
            performance.place(network)
        return self

    def fill(self, rgbs: np.ndarray, holes: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Fill uint8 `[batch, height, width, 3]` images whose sides divide by 8.

        Returns them and, for ZITS, the structure maps that guided it. Nothing in a hole is read.
        """
        rgbs = rgbs * ~holes[..., None]
        device = next(self.generator.parameters()).device
        batch = generator_inputs(self.config, device, image=rgbs, mask=holes)
        with evaluating(self.generator) as generator:
            if self.restorer:
                batch["structure"] = self.restorer.restore(rgbs, holes)
            filled = np.where(holes[..., None], to_uint8(generator(batch)), rgbs)
        return filled, to_uint8(batch["structure"]) if self.restorer else None


def generator_inputs(
    config: FtrConfig, device: torch.device, **maps: np.ndarray
) -> dict[str, torch.Tensor]:
    """Batches of uint8 maps as floats, with the encoding of their `mask` for ZITS.

    They are contiguous; a convolution converts them to the memory format of its weights.
    """
    if not config.lama:
        maps["square"] = np.stack([square_hole(hole) for hole in maps["mask"]])
    batch = {key: torch.from_numpy(array).to(device) for key, array in maps.items()}
    batch = to_floats(batch, torch.contiguous_format)
    if not config.lama:
        batch |= encode_holes(batch["mask"], batch.pop("square"), config.encoder.distances)
    return batch

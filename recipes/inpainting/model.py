"""Building an inpainter's networks, and running them once over whole images."""

import inspect
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from recipes.inpainting.config import FtrConfig
from recipes.inpainting.networks.encoder import StructureEncoder
from recipes.inpainting.networks.generator import Generator, GuidedGenerator
from recipes.inpainting.networks.tensors import to_floats, to_uint8
from recipes.inpainting.structure.guidance import StructureRestorer
from recipes.inpainting.structure.hole_encoding import encode_holes, square_hole
from recipes.inpainting.structure.maps import hide
from toolkit import UserError, evaluating, require, unwrapped
from toolkit.config import import_user_callable


def build_generator(config: FtrConfig) -> GuidedGenerator:
    """Build the generator, with its encoder for ZITS.

    This imports `config.generator.factory`, which must therefore come from the user.
    """
    factory = config.generator.factory
    kind = import_user_callable(factory, "the generator") if factory else Generator
    generator = kind(config.generator)
    require(isinstance(generator, nn.Module), f"the generator {factory} is no torch.nn.Module")
    if config.lama:
        return GuidedGenerator(generator, None)
    try:
        inspect.signature(generator.forward).bind("image", "mask", "guidance")
    except TypeError:
        raise UserError(
            "ZITS calls its generator as (image, mask, guidance); take all three, or add --lama"
        ) from None
    encoder = StructureEncoder(config.encoder, config.generator.width, config.encoder_gate)
    return GuidedGenerator(generator, encoder)


def build_restorer(config: FtrConfig) -> StructureRestorer | None:
    """Build ZITS's frozen TSR, SSU and line detector. LaMa has none."""
    return None if config.lama else StructureRestorer(config)


def by_role(generator: nn.Module, restorer: nn.Module | None) -> dict[str, nn.Module]:
    """Return the parts of both networks, under the names that checkpoints have for them."""
    frozen = restorer.named_children() if restorer else ()
    return dict((*unwrapped(generator).named_children(), *frozen))


@dataclass
class InpaintingModel:
    """LaMa, or ZITS with its frozen `restorer`, ready to fill holes."""

    config: FtrConfig
    generator: nn.Module
    """A `GuidedGenerator`, which may be prepared or inside an `EMA`."""
    restorer: StructureRestorer | None

    @classmethod
    def build(cls, config: FtrConfig) -> "InpaintingModel":
        """Build the model with fresh weights."""
        return cls(config, build_generator(config), build_restorer(config))

    def networks(self) -> dict[str, nn.Module]:
        """Return the networks by role, as checkpoints name them."""
        return by_role(self.generator, self.restorer)

    def fill(
        self, rgbs: np.ndarray, holes: np.ndarray, structure: torch.Tensor | None = None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Fill uint8 `[batch, height, width, 3]` images whose sides divide by 8.

        Returns them and, for ZITS, the structure maps that guided it, which are TSR's unless
        `structure` is given. Nothing in a hole is read, but for guide strokes in a fourth channel.
        """
        rgbs = hide(rgbs, holes)
        device = next(self.generator.parameters()).device
        batch = generator_inputs(self.config, device, image=rgbs[..., :3], mask=holes)
        with evaluating(self.generator) as generator:
            if self.restorer:
                maps = self.restorer.restore(rgbs, holes) if structure is None else structure
                batch["structure"] = maps.to(device)
            np.copyto(rgbs[..., :3], to_uint8(generator(batch)), where=holes[..., None])
        return rgbs, to_uint8(batch["structure"]) if self.restorer else None


def generator_inputs(
    config: FtrConfig, device: torch.device, **maps: np.ndarray
) -> dict[str, torch.Tensor]:
    """Convert batches of uint8 maps to floats, and add the encoding of `mask` for ZITS.

    They are contiguous; a convolution converts them to the memory format of its weights.
    """
    batch = {key: torch.from_numpy(array).to(device) for key, array in maps.items()}
    batch = to_floats(batch, torch.contiguous_format)
    if not config.lama:
        squares = torch.from_numpy(np.stack([square_hole(hole) for hole in maps["mask"]]))
        batch |= encode_holes(batch["mask"], squares[:, None].to(device), config.encoder.distances)
    return batch

"""ZITS's frozen half: TSR completes the structure maps, and SSU enlarges them."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recipes.inpainting.config import FtrConfig
from recipes.inpainting.networks.tensors import to_floats
from recipes.inpainting.networks.transformer import StructureTransformer, complete_structure
from recipes.inpainting.networks.upsampler import StructureUpsampler
from recipes.inpainting.networks.wireframe import WireframeDetector
from recipes.inpainting.structure.lines import find_segments
from recipes.inpainting.structure.maps import draw_lines, known_structure, resize_known

ROUNDS = 5
# Up to this enlargement, training uses nearest neighbours as often as the upsampler.
_SLIGHT_ENLARGEMENT = 300 / 256


def transformer_inputs(
    rgbs: np.ndarray, holes: np.ndarray, size: int, sigma: float, detector: WireframeDetector | None
) -> dict[str, Tensor]:
    """TSR's `image`, `mask` and `structure` for a batch, from known pixels alone."""
    samples = []
    for rgb, hole in zip(rgbs, holes, strict=True):
        lines = draw_lines(find_segments(rgb, detector, hole), size, size)
        rgb, hole = resize_known(rgb, hole, size, size)
        samples.append(
            {"image": rgb, "mask": hole, "structure": known_structure(rgb, hole, lines, sigma)}
        )
    return to_floats(torch.utils.data.default_collate(samples), torch.contiguous_format)


class StructureRestorer(nn.Module):
    def __init__(self, config: FtrConfig) -> None:
        super().__init__()
        self.size = config.transformer.size
        self.sigma = config.structure.sigma_at(self.size)
        self.transformer = StructureTransformer(config.transformer)
        self.upsampler = StructureUpsampler(config.upsampler)
        self.detector = WireframeDetector() if config.structure.detector else None
        self.requires_grad_(False).eval()

    def restore(self, rgbs: np.ndarray, holes: np.ndarray) -> Tensor:
        """The completed structure maps of images with holes, at the images' size."""
        inputs = transformer_inputs(rgbs, holes, self.size, self.sigma, self.detector)
        image, mask, structure = (inputs[key].to(self.transformer.pos_emb.device) for key in inputs)
        structure = complete_structure(self.transformer, image, mask, structure, ROUNDS)
        while structure.shape[-1] < max(holes.shape[1:]):
            structure = self.upsampler.enlarge(structure)
        return F.interpolate(structure, holes.shape[1:], mode="bilinear")

    def sample(
        self, rng: np.random.Generator, side: int, image: Tensor, mask: Tensor, structure: Tensor
    ) -> Tensor:
        """Completed maps for training, with the rounds and the enlargement drawn at random."""
        rounds = int(rng.integers(1, ROUNDS + 1))
        structure = complete_structure(self.transformer, image, mask, structure, rounds)
        if side <= self.size or (side < _SLIGHT_ENLARGEMENT * self.size and rng.random() < 0.5):
            return F.interpolate(
                structure, side, mode="bilinear" if side < self.size else "nearest"
            )
        shift, gain = rng.uniform(1.5, 3, 2)
        return F.interpolate(self.upsampler.enlarge(structure, shift, gain), side, mode="bilinear")

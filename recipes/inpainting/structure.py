"""ZITS's frozen half: it completes a sketch at TSR's size, and enlarges it to the picture's."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recipes.inpainting.config import FtrConfig
from recipes.inpainting.lines import find_segments
from recipes.inpainting.networks.transformer import StructureTransformer, complete_sketch
from recipes.inpainting.networks.upsampler import StructureUpsampler
from recipes.inpainting.networks.wireframe import WireframeDetector
from recipes.inpainting.samples import known_sketch, to_floats
from recipes.inpainting.sketches import draw_lines, resize_known

ROUNDS = 5
# Up to this enlargement, training uses nearest neighbours as often as the upsampler.
_SLIGHT_ENLARGEMENT = 300 / 256


def transformer_inputs(
    rgbs: np.ndarray, holes: np.ndarray, size: int, sigma: float, detector: WireframeDetector | None
) -> dict[str, Tensor]:
    """TSR's `image`, `mask` and `sketch` for a batch, from known pixels alone."""
    samples = []
    for rgb, hole in zip(rgbs, holes, strict=True):
        lines = draw_lines(find_segments(rgb, detector, hole), size, size)
        rgb, hole = resize_known(rgb, hole, size, size)
        samples.append(
            {"image": rgb, "mask": hole, "sketch": known_sketch(rgb, hole, lines, sigma)}
        )
    return to_floats(torch.utils.data.default_collate(samples), torch.contiguous_format)


class Structure(nn.Module):
    def __init__(self, config: FtrConfig) -> None:
        super().__init__()
        self.size = config.transformer.size
        self.sigma = config.sketches.sigma_at(self.size)
        self.transformer = StructureTransformer(config.transformer)
        self.upsampler = StructureUpsampler(config.upsampler)
        self.detector = WireframeDetector() if config.sketches.detector else None
        self.requires_grad_(False).eval()

    def restore(self, rgbs: np.ndarray, holes: np.ndarray) -> Tensor:
        """The whole sketch of pictures with holes, at their size."""
        inputs = transformer_inputs(rgbs, holes, self.size, self.sigma, self.detector)
        image, mask, sketch = (inputs[key].to(self.transformer.pos_emb.device) for key in inputs)
        sketch = complete_sketch(self.transformer, image, mask, sketch, ROUNDS)
        while sketch.shape[-1] < max(holes.shape[1:]):
            sketch = self.upsampler.enlarge(sketch)
        return F.interpolate(sketch, holes.shape[1:], mode="bilinear")

    def sample(
        self, rng: np.random.Generator, side: int, image: Tensor, mask: Tensor, sketch: Tensor
    ) -> Tensor:
        """Completed sketches for training, with the rounds and the enlargement drawn at random."""
        rounds = int(rng.integers(1, ROUNDS + 1))
        sketch = complete_sketch(self.transformer, image, mask, sketch, rounds)
        if side <= self.size or (side < _SLIGHT_ENLARGEMENT * self.size and rng.random() < 0.5):
            return F.interpolate(sketch, side, mode="bilinear" if side < self.size else "nearest")
        shift, gain = rng.uniform(1.5, 3, 2)
        return F.interpolate(self.upsampler.enlarge(sketch, shift, gain), side, mode="bilinear")

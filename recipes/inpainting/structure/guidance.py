"""ZITS's guidance for the generator: TSR completes the structure maps, and SSU enlarges them."""

from bisect import bisect_left
from collections.abc import Mapping

import numpy as np
import torch
from skimage.morphology import dilation
from torch import Tensor, nn
from torch.nn import functional as F

from recipes.inpainting.config import FtrConfig
from recipes.inpainting.networks.tensors import to_floats
from recipes.inpainting.networks.transformer import StructureTransformer, complete_structure
from recipes.inpainting.networks.upsampler import StructureUpsampler
from recipes.inpainting.networks.wireframe import WireframeDetector
from recipes.inpainting.structure.hole_encoding import encode_holes
from recipes.inpainting.structure.lines import find_segments
from recipes.inpainting.structure.maps import (
    draw_lines,
    find_edges,
    find_edges_in_batch,
    known_structure,
    resize_known,
    stack_structure,
)
from toolkit import Run
from toolkit.data import rng_for
from toolkit.performance import Performance

ROUNDS = 5
# Up to this enlargement, training uses nearest neighbours as often as the upsampler.
_SLIGHT_ENLARGEMENT = 300 / 256


def transformer_inputs(
    rgbs: np.ndarray, holes: np.ndarray, size: int, sigma: float, detector: WireframeDetector | None
) -> dict[str, Tensor]:
    """Make TSR's inputs from the known pixels, and from any guide strokes in a fourth channel."""
    samples = []
    for layers, hole in zip(rgbs, holes, strict=True):
        lines = draw_lines(find_segments(layers[..., :3], detector, hole), size, size)
        layers, hole = resize_known(layers, hole, size, size)
        rgb, strokes = layers[..., :3], layers[..., 3:].sum(2) > 0
        structure, unknown = known_structure(rgb, hole, lines, sigma), hole
        if strokes.any():
            drawn = _stroke_structure(strokes, sigma)
            is_given = hole & dilation(strokes | drawn.any(2))
            structure[is_given], unknown = drawn[is_given], hole & ~is_given
        samples.append({"image": rgb, "mask": hole, "structure": structure, "unknown": unknown})
    return to_floats(torch.utils.data.default_collate(samples), torch.contiguous_format)


def _stroke_structure(strokes: np.ndarray, sigma: float) -> np.ndarray:
    """Find the edges and lines of a picture of the strokes, as if it were a photo."""
    rgb = np.dstack([strokes * np.uint8(255)] * 3)
    lines = draw_lines(find_segments(rgb, None), *strokes.shape)
    return stack_structure(find_edges(rgb, sigma), lines)


def transformer_batch(batch: Mapping[str, Tensor], sigma: float) -> dict[str, Tensor]:
    """Add TSR's input `structure` and its target to a batch of floats, on the batch's device."""
    image, lines, hole = batch["image"], batch["lines"], batch["mask"]
    edges = find_edges_in_batch(image, sigma)
    # Where the hole has shrunk, the truth stands in for what earlier rounds would have fixed.
    given = torch.where(hole > 0, edges, find_edges_in_batch(image, sigma, hole))
    structure, true = torch.cat([given, lines], 1), torch.cat([edges, lines], 1)
    return {**batch, "structure": structure, "true_structure": true}


class StructureRestorer(nn.Module):
    """ZITS's frozen networks: TSR, SSU and any line detector."""

    def __init__(self, config: FtrConfig) -> None:
        super().__init__()
        self.size = config.transformer.size
        self.sigma = config.structure.sigma_at(self.size)
        self.transformer = StructureTransformer(config.transformer)
        self.upsampler = StructureUpsampler(config.upsampler)
        self.detector = WireframeDetector() if config.structure.detector else None
        self.requires_grad_(False).eval()

    def restore(self, rgbs: np.ndarray, holes: np.ndarray, rounds: int = ROUNDS) -> Tensor:
        """Return the images' structure maps, at their size. With no rounds, holes stay blank."""
        inputs = transformer_inputs(rgbs, holes, self.size, self.sigma, self.detector)
        device = self.transformer.pos_emb.device
        image, mask, structure, unknown = (maps.to(device) for maps in inputs.values())
        structure = complete_structure(self.transformer, image, mask, structure, rounds, unknown)
        while structure.shape[-1] < max(holes.shape[1:]):
            structure = self.upsampler.enlarge(structure)
        return F.interpolate(structure, holes.shape[1:], mode="bilinear")

    def sample(
        self, rng: np.random.Generator, side: int, image: Tensor, mask: Tensor, structure: Tensor
    ) -> Tensor:
        """Complete maps for training, with the rounds and the enlargement drawn at random."""
        rounds = int(rng.integers(1, ROUNDS + 1))
        structure = complete_structure(self.transformer, image, mask, structure, rounds)
        if side <= self.size or (side < _SLIGHT_ENLARGEMENT * self.size and rng.random() < 0.5):
            mode = "bilinear" if side < self.size else "nearest"
            return F.interpolate(structure, side, mode=mode)
        shift, gain = rng.uniform(1.5, 3, 2)
        return F.interpolate(self.upsampler.enlarge(structure, shift, gain), side, mode="bilinear")


def training_inputs(
    batch: Mapping[str, Tensor],
    restorer: StructureRestorer | None,
    run: Run[FtrConfig],
    performance: Performance,
) -> dict[str, Tensor]:
    """Convert the batch to floats. For ZITS, add its structure maps and its holes' encoding."""
    config, step, batch = run.config, run.clock.step, to_floats(batch, performance.memory_format)
    if restorer is None:
        return batch
    # The global batch's first samples get TSR's maps. Count those that this process holds.
    predicted = bisect_left(run.offsets, config.predicted_count(step))
    image, mask, structures = batch["image"], batch["mask"], []
    if predicted:
        small_image, hole, lines = (
            batch.get(f"small_{key}", batch[key])[:predicted] for key in ("image", "mask", "lines")
        )
        edges = find_edges_in_batch(small_image, restorer.sigma, hole)
        known = torch.cat([edges, lines * (1 - hole)], 1)
        with performance.autocast():
            rng = rng_for(config.seed, "structure", step)
            structures.append(restorer.sample(rng, image.shape[-1], small_image, hole, known))
    if predicted < len(image):
        sigma = config.structure.sigma_at(config.size_at(step))
        edges = find_edges_in_batch(image[predicted:], sigma)
        structures.append(torch.cat([edges, batch["lines"][predicted:]], 1))
    inputs = encode_holes(mask, batch.get("square_mask", mask), config.encoder.distances)
    inputs |= {"image": image, "mask": mask, "structure": torch.cat(structures)}
    layout = performance.memory_format
    return {key: maps.contiguous(memory_format=layout) for key, maps in inputs.items()}

"""What guides ZITS's generator in training: sketches and hole encodings, made on the device."""

from collections.abc import Mapping

import torch
from torch import Tensor

from recipes.inpainting.batched_edges import find_edges_in_batch
from recipes.inpainting.config import FtrConfig
from recipes.inpainting.hole_encoding import encode_holes
from recipes.inpainting.samples import side_at
from recipes.inpainting.structure import Structure
from toolkit.data import rng_for
from toolkit.performance import Performance


def with_guidance(
    batch: Mapping[str, Tensor],
    predicted: int,
    structure: Structure,
    config: FtrConfig,
    step: int,
    tuning: Performance,
) -> dict[str, Tensor]:
    """The first `predicted` samples get TSR's sketch, and the others the true one."""
    image, mask, sketches = batch["image"], batch["mask"], []
    if predicted:
        small_image, hole, lines = (
            batch.get(f"small_{key}", batch[key])[:predicted] for key in ("image", "mask", "lines")
        )
        edges = find_edges_in_batch(small_image, structure.sigma, hole)
        given = small_image, hole, torch.cat([edges, lines * (1 - hole)], 1)
        with tuning.autocast():
            rng = rng_for(config.seed, "structure", step)
            sketches.append(structure.sample(rng, image.shape[-1], *given))
    if predicted < len(image):
        sigma = config.sketches.sigma_at(side_at(config, step))
        edges = find_edges_in_batch(image[predicted:], sigma)
        sketches.append(torch.cat([edges, batch["lines"][predicted:]], 1))
    maps = encode_holes(mask, batch.get("square_mask", mask), config.encoder.distances)
    maps |= {"image": image, "mask": mask, "sketch": torch.cat(sketches)}
    return {key: one.contiguous(memory_format=tuning.memory_format) for key, one in maps.items()}

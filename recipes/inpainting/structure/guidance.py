"""From a loader's batch to the generator's inputs, with ZITS's guidance made on the device."""

from bisect import bisect_left
from collections.abc import Mapping

import torch
from torch import Tensor

from recipes.inpainting.config import FtrConfig
from recipes.inpainting.networks.tensors import to_floats
from recipes.inpainting.structure.batched_edges import find_edges_in_batch
from recipes.inpainting.structure.hole_encoding import encode_holes
from recipes.inpainting.structure.restorer import StructureRestorer
from toolkit import Run
from toolkit.data import rng_for
from toolkit.performance import Performance


def training_inputs(
    batch: Mapping[str, Tensor],
    restorer: StructureRestorer | None,
    run: Run[FtrConfig],
    performance: Performance,
) -> dict[str, Tensor]:
    """The batch as floats. For ZITS, with its structure maps and the encoding of its holes."""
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

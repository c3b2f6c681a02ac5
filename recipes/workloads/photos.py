"""Inputs for the three inpainting workloads, made from the built-in photos."""

import numpy as np
from accelerate.utils import send_to_device
from torch import Tensor
from torch.utils.data import default_collate

from recipes.inpainting.config import Masks
from recipes.inpainting.data.masks import TrainingHoles
from recipes.inpainting.networks.tensors import to_floats
from toolkit import Draw, Run
from toolkit.data import Photo, Transform, built_in_photos, rng_for


def no_lines(photo: Photo) -> np.ndarray:
    return np.zeros((0, 5), np.float32)


def generated_holes(run: Run) -> TrainingHoles:
    return TrainingHoles(Masks(), run.config.cache)


def samples_of(transform: Transform, count: int) -> dict[str, Tensor]:
    photos = built_in_photos()
    draws = (Draw(n % len(photos), n, 0, rng_for(0, "speed test", n)) for n in range(count))
    return default_collate([transform(photos[draw.index], draw) for draw in draws])


def loaded(transform: Transform, count: int, run: Run) -> dict[str, Tensor]:
    """Return a batch as the loader hands it to the recipe's loop."""
    return send_to_device(samples_of(transform, count), run.device)


def batch_of(transform: Transform, count: int, run: Run) -> dict[str, Tensor]:
    return to_floats(loaded(transform, count, run), run.performance.memory_format)

"""Augmented training windows. All randomness comes from the sample's `Draw`."""

import numpy as np
import torch
import torch.nn.functional as F
from monai.transforms import create_rotate
from numpy.random import Generator
from torch import Tensor

from recipes.volumes.config import Augmentation, Config
from recipes.volumes.data.preprocessing import cut
from recipes.volumes.data.splits import Case
from recipes.volumes.networks.network import draw_noise
from toolkit import Draw


def training_crop(config: Config, case: Case, draw: Draw) -> dict:
    """Draw one window of a case: its `image` and `classes`, and the network's `noise`."""
    settings, window, rng = config.augmentation, np.array(config.model.window), draw.rng
    start = _draw_start(case, window, settings.foreground, rng)
    is_warped = rng.random() < settings.warp
    crops = _warp(case, start, window, settings, rng) if is_warped else _cut(case, start, window)

    flips = [axis + 1 for axis in settings.flip_axes if rng.random() < settings.flip]
    turns = int(rng.integers(1, 4)) if rng.random() < settings.quarter_turn else 0
    image, classes = (crop.flip(flips).rot90(turns, (1, 2)) for crop in crops)
    if rng.random() < settings.gain:
        image = image * (1 + rng.uniform(-settings.intensity, settings.intensity))
    if rng.random() < settings.offset:
        image = image + rng.uniform(-settings.intensity, settings.intensity)
    return {"image": image, "classes": classes.byte(), "noise": draw_noise(config.model, rng)}


def _draw_start(case: Case, window: np.ndarray, foreground: float, rng: Generator) -> np.ndarray:
    """Draw the corner of a window around a voxel, moved to fit. A short axis is centred."""
    shape = np.array(case.classes.shape[1:])
    pools = [case.labelled, case.unlabelled][:: 1 if rng.random() < foreground else -1]
    centres = next((pool.numpy() for pool in pools if len(pool)), shape[None] // 2)
    inside = np.clip(rng.choice(centres) - window // 2, 0, shape - window)
    return np.where(shape < window, -((window - shape) // 2), inside)


def _warp(
    case: Case, start: np.ndarray, window: np.ndarray, settings: Augmentation, rng: Generator
) -> tuple[Tensor, Tensor]:
    """Return the image and classes of the window at `start`, under a random affine transform."""
    angles = np.radians(settings.warp_degrees) * rng.uniform(-1, 1, 3)
    zoom = (1 + settings.warp_zoom) ** rng.uniform(-1, 1)
    matrix = zoom * np.asarray(create_rotate(3, angles))[:3, :3]
    centre = start + (window - 1) / 2 + settings.warp_voxels * rng.uniform(-1, 1, 3)

    # Only the box that the rotated window reaches is read, however large the scan.
    reach = np.abs(matrix) @ (window - 1) / 2
    first = np.floor(centre - reach).astype(int)
    size = np.ceil(centre + reach).astype(int) - first + 1
    image, classes = _cut(case, first, size)

    # grid_sample's coordinates run from −1 to 1 across each box, in z, y, x order.
    half_size = (size - 1) / 2
    linear = matrix * (window - 1) / 2 / half_size[:, None]
    affine = np.column_stack([linear[:, ::-1], (centre - first) / half_size - 1])[::-1]
    theta = torch.tensor(affine[None].copy(), dtype=torch.float32)
    points = F.affine_grid(theta, [1, 1, *window.tolist()], align_corners=True)

    def sample(volume: Tensor) -> Tensor:
        return F.grid_sample(volume[None], points, padding_mode="border", align_corners=True)[0]

    # Interpolating each class's mask gives smoother borders than nearest-neighbour.
    present = classes.flatten().bincount().nonzero().flatten()
    masks = sample((classes == present.view(-1, 1, 1, 1)).float())
    return sample(image), present[masks.max(0, keepdim=True).indices]


def _cut(case: Case, start: np.ndarray, size: np.ndarray) -> tuple[Tensor, Tensor]:
    image = cut(case.volume.image, start, size, case.volume.background)
    return image, cut(case.classes, start, size, torch.zeros(1))

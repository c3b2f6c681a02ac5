"""One augmented training window from a case. All randomness comes from the sample's `Draw`."""

import numpy as np
import torch
import torch.nn.functional as F
from monai.transforms import create_rotate
from torch import Tensor

from recipes.volumes.config import Augmentation, Config
from recipes.volumes.data.cases import Case
from recipes.volumes.data.grid import cut
from recipes.volumes.networks.network import draw_noise
from toolkit import Draw


class Crops:
    """The training transform."""

    def __init__(self, config: Config) -> None:
        self._config = config

    def __call__(self, case: Case, draw: Draw) -> dict:
        settings, rng = self._config.augmentation, draw.rng
        window = np.array(self._config.model.window)
        start = _start(case, window, settings.foreground, rng)
        if rng.random() < settings.warp:
            image, classes = _warped(case, start, window, settings, rng)
        else:
            image, classes = _cut(case, start, window)

        flips = [axis + 1 for axis in settings.flip_axes if rng.random() < settings.flip]
        turns = int(rng.integers(1, 4)) if rng.random() < settings.quarter_turn else 0
        image, classes = (one.flip(flips).rot90(turns, (1, 2)) for one in (image, classes))
        if rng.random() < settings.gain:
            image = image * (1 + rng.uniform(-settings.intensity, settings.intensity))
        if rng.random() < settings.offset:
            image = image + rng.uniform(-settings.intensity, settings.intensity)
        return {
            "image": image,
            "classes": classes.byte(),
            "noise": draw_noise(self._config.model, rng),
        }


def _start(
    case: Case, window: np.ndarray, foreground: float, rng: np.random.Generator
) -> np.ndarray:
    """A window around a drawn voxel, moved inwards to fit. A short axis sits in its middle."""
    shape = np.array(case.classes.shape[1:])
    pools = [case.labelled, case.unlabelled][:: 1 if rng.random() < foreground else -1]
    pool = next((one.numpy() for one in pools if len(one)), shape[None] // 2)
    inside = np.clip(rng.choice(pool) - window // 2, 0, shape - window)
    return np.where(shape < window, -((window - shape) // 2), inside)


def _cut(case: Case, start: np.ndarray, size: np.ndarray) -> tuple[Tensor, Tensor]:
    box = start.tolist(), size.tolist()
    return (
        cut(case.volume.image, *box, case.volume.background),
        cut(case.classes, *box, torch.zeros(1)),
    )


def _warped(
    case: Case,
    start: np.ndarray,
    window: np.ndarray,
    settings: Augmentation,
    rng: np.random.Generator,
) -> tuple[Tensor, Tensor]:
    angles = np.radians(settings.warp_degrees) * rng.uniform(-1, 1, 3)
    zoom = (1 + settings.warp_zoom) ** rng.uniform(-1, 1)
    matrix = zoom * np.asarray(create_rotate(3, angles))[:3, :3]
    centre = start + (window - 1) / 2 + settings.warp_voxels * rng.uniform(-1, 1, 3)

    # Only the box that the turned window reaches is read, however large the scan.
    reach = np.abs(matrix) @ (window - 1) / 2
    first = np.floor(centre - reach).astype(int)
    size = np.ceil(centre + reach).astype(int) - first + 1
    image, classes = _cut(case, first, size)

    # grid_sample counts from −1 to 1 across each box, and lists its axes last to first.
    half_size = (size - 1) / 2
    linear = matrix * (window - 1) / 2 / half_size[:, None]
    affine = np.column_stack([linear[:, ::-1], (centre - first) / half_size - 1])[::-1]
    theta = torch.tensor(affine[None].copy(), dtype=torch.float32)
    points = F.affine_grid(theta, [1, 1, *window.tolist()], align_corners=True)

    def sample(volume: Tensor) -> Tensor:
        return F.grid_sample(volume[None], points, padding_mode="border", align_corners=True)[0]

    # Interpolating each class's mask keeps the borders smoother than the nearest voxel would.
    present = classes.flatten().bincount().nonzero().flatten()
    masks = sample((classes == present.view(-1, 1, 1, 1)).float())
    return sample(image), present[masks.max(0, keepdim=True).indices]

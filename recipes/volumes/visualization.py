"""Axial slices that show a prediction, and the stage at which each patch was pruned."""

from collections.abc import Sequence

import matplotlib
import numpy as np
import torch
from PIL import Image

from recipes.volumes.config import Config
from recipes.volumes.data.preprocessing import Volume, cut
from recipes.volumes.data.scans import Scan
from recipes.volumes.data.targets import Targets
from recipes.volumes.networks.network import Network
from toolkit.data import contact_sheet

_SLICE_POSITIONS = (0.1, 0.3, 0.5, 0.7, 0.9)
_CELL_PIXELS = 192


def prediction_image(
    scan: Scan, truth: np.ndarray, predicted: np.ndarray, config: Config
) -> np.ndarray:
    """Draw rows of scan, truth and prediction, through the labelled part of the scan."""
    labelled = np.flatnonzero(truth.any((0, 1)))
    planes = _planes(labelled if len(labelled) else np.arange(truth.shape[2]))
    image, values = scan.intensities()[0][..., planes], Targets(config).values
    if config.preprocessing.normalise == "range":
        image = image.clip(*config.preprocessing.input_range)
    grey = to_grey(image)[..., None].repeat(3, -1)
    palette = np.resize(matplotlib.colormaps["tab10"](range(10))[:, :3], (len(values), 3))
    rows = [grey]
    for labels in (truth[..., planes], predicted[..., planes]):
        colours = palette[values.searchsorted(labels) - 1]
        rows.append(np.where(labels[..., None] > 0, 0.4 * grey + 0.6 * colours, grey))
    return _sheet(rows, planes, scan.spacing, ["scan", "truth", "prediction"])


def pruning_image(network: Network, volume: Volume, config: Config) -> np.ndarray:
    """Draw the scan's central window, with its patches tinted by the stage that pruned them."""
    model, spacing = config.model, config.preprocessing.spacing or (1, 1, 1)
    sides = zip(volume.image.shape[1:], model.window, strict=True)
    start = [int((side - length) / 2) for side, length in sides]
    window = cut(volume.image, start, model.window, volume.background)
    stages = network.exit_stages(window[None].to(network.encoder.pos_embed.device))[0].cpu()
    voxels = torch.kron(stages, stages.new_ones([model.patch] * 3)).numpy()

    planes = _planes(np.arange(model.window[2]))
    grey = to_grey(window[0].numpy()[..., planes])[..., None].repeat(3, -1)
    colours = matplotlib.colormaps["viridis"](voxels[..., planes] / len(model.prune_after))
    blocks = ", ".join(map(str, model.prune_after))
    legend = f"from dark to bright: pruned after block {blocks}; yellow: kept to the end"
    return _sheet([grey, (grey + colours[..., :3]) / 2], planes, spacing, ["window", legend])


def _planes(candidates: np.ndarray) -> list[int]:
    return [int(candidates[int(position * len(candidates))]) for position in _SLICE_POSITIONS]


def to_grey(image: np.ndarray) -> np.ndarray:
    """Rescale intensities to between 0 and 1, ignoring the extremes."""
    low, high = np.percentile(image, [0.5, 99.5])
    return np.clip((image - low) / (high - low or 1), 0, 1)


def to_scale(plane: np.ndarray, spacing: Sequence[float], side: int) -> np.ndarray:
    """Draw `[x, y, rgb]` in 0 to 1 as uint8 with y up, to scale, and `side` pixels at most."""
    extent = np.multiply(plane.shape[:2], spacing)
    width, height = np.ceil(extent * side / extent.max()).astype(int).tolist()
    upright = Image.fromarray(np.rot90(plane * 255).astype(np.uint8))
    return np.array(upright.resize((width, height), Image.Resampling.NEAREST))


def _sheet(
    rows: Sequence[np.ndarray], planes: list[int], spacing: Sequence[float], captions: list[str]
) -> np.ndarray:
    """Tile `[x, y, plane, rgb]` stacks to scale, in neurological orientation (anterior up)."""
    stacks = (np.moveaxis(row, 2, 0) for row in rows)
    cells = [[to_scale(plane, spacing[:2], _CELL_PIXELS) for plane in stack] for stack in stacks]
    return contact_sheet(cells, [f"slice {plane}" for plane in planes], captions)

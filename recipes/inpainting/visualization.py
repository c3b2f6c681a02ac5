"""Drawing fills and structure maps for the contact sheets."""

from collections.abc import Sequence

import numpy as np
from einops import repeat

from recipes.inpainting import metrics
from recipes.inpainting.model import InpaintingModel
from toolkit.data import contact_sheet

# Smaller images are enlarged, or the titles and captions would not fit.
_SMALLEST_CELL = 128


def draw_structure(structure: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """An RGB image: black edges and blue lines, over a tinted hole."""
    background = np.where(hole[..., None], (255, 228, 190), 255)
    edges, lines = structure[..., :1] / 255, structure[..., 1:] / 255
    return (background * (1 - edges) * (1 - lines) + lines * (0, 90, 255)).astype(np.uint8)


def comparison_sheet(
    model: InpaintingModel,
    samples: Sequence[tuple[np.ndarray, np.ndarray]],
    captions: Sequence[str] = (),
) -> np.ndarray:
    """A row for each (image, hole): the hole, Telea's fill, ZITS's structure, ours, the truth."""
    rows = []
    for true, hole in samples:
        (filled,), structures = model.fill(true[None], hole[None])
        guide = [] if structures is None else [draw_structure(structures[0], hole)]
        holed = np.where(hole[..., None], np.array((255, 140, 60), np.uint8), true)
        cells = [holed, metrics.telea(true, hole), *guide, filled, true]
        zoom = -(-_SMALLEST_CELL // len(true))
        rows.append([repeat(cell, "h w c -> (h y) (w x) c", y=zoom, x=zoom) for cell in cells])
    titles = ["hole", "Telea", *["edges and lines"] * bool(model.restorer), "ours", "truth"]
    return contact_sheet(rows, titles, captions)

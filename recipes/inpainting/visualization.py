"""Drawing structure maps for the contact sheets."""

import numpy as np


def draw_structure(structure: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """An RGB image: black edges and blue lines, over a tinted hole."""
    background = np.where(hole[..., None], (255, 228, 190), 255)
    edges, lines = structure[..., :1] / 255, structure[..., 1:] / 255
    return (background * (1 - edges) * (1 - lines) + lines * (0, 90, 255)).astype(np.uint8)

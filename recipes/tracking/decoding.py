"""From one frame's score map to one box."""

import numpy as np
from einops import rearrange

from recipes.tracking import boxes
from recipes.tracking.boxes import Size
from recipes.tracking.config import TrackerConfig


def cell_boxes(distances: np.ndarray, stride: int) -> np.ndarray:
    """Each cell's box in crop pixels, `[rows, columns, 4]`, from `[4, rows, columns]`."""
    before, after = rearrange(distances, "(side xy) h w -> side h w xy", xy=2)
    steps = stride * np.arange(len(before))
    return np.concatenate([np.stack(np.meshgrid(steps, steps), -1) - before, before + after], -1)


def choose_box(
    scores: np.ndarray, candidates: np.ndarray, last_sides: np.ndarray, config: TrackerConfig
) -> tuple[np.ndarray, float]:
    """The winning cell's box and its unpenalised score. Sizes are in crop pixels."""
    if not config.smooth:
        best = np.unravel_index(scores.argmax(), scores.shape)
        return candidates[best], float(scores[best])

    change = _change(candidates[..., 2:], last_sides)
    penalised = scores * np.exp(-config.penalty_k * (change - 1))
    window = np.outer(*map(np.hanning, scores.shape))
    ranks = (1 - config.window_influence) * penalised + config.window_influence * window
    best = np.unravel_index(ranks.argmax(), ranks.shape)
    box, rate = candidates[best], config.size_rate * penalised[best]
    if config.smoothing == "corner":
        box = np.concatenate([box[:2], last_sides + rate**2 * (box[2:] - last_sides)])
    else:
        box = boxes.from_centre(boxes.centre(box), last_sides + rate * (box[2:] - last_sides))
    return box, float(scores[best])


def place_in_frame(box: np.ndarray, frame: Size, whole_pixels: bool) -> np.ndarray:
    return boxes.kept_usable(boxes.slid_inside(box.round(), frame) if whole_pixels else box, frame)


def _change(sides: np.ndarray, last: np.ndarray) -> np.ndarray:
    """The factor by which the scale differs, times that of the aspect ratio. 1 for no change."""

    def shape(sides: np.ndarray) -> np.ndarray:
        scale = np.sqrt((sides + sides.mean(-1, keepdims=True)).prod(-1))
        return np.stack([scale, sides[..., 0] / sides[..., 1]], -1)

    ratios = shape(np.maximum(sides, 1e-3)) / shape(last)
    return np.maximum(ratios, 1 / ratios).prod(-1)

"""Decoding one frame's score map and distances into the target's box."""

import numpy as np
from einops import rearrange

from recipes.tracking import boxes
from recipes.tracking.boxes import Size
from recipes.tracking.config import TrackerConfig


def cell_boxes(distances: np.ndarray, stride: int) -> np.ndarray:
    """Turn `[4, rows, columns]` distances into `[rows, columns, 4]` boxes in crop pixels."""
    before, after = rearrange(distances, "(side xy) h w -> side h w xy", xy=2)
    steps = stride * np.arange(len(before))
    return np.concatenate([np.stack(np.meshgrid(steps, steps), -1) - before, before + after], -1)


def choose_box(
    scores: np.ndarray, candidates: np.ndarray, last_sides: np.ndarray, config: TrackerConfig
) -> tuple[np.ndarray, float]:
    """Return the best cell's box and its raw score. Sizes are in crop pixels.

    With `config.smooth`, cells are ranked after SiamRPN's scale penalty and cosine window, and the
    size moves only part of the way from `last_sides` to the predicted one.
    """
    if not config.smooth:
        best = np.unravel_index(scores.argmax(), scores.shape)
        return candidates[best], float(scores[best])

    change = _shape_change(candidates[..., 2:], last_sides)
    penalised = scores * np.exp(-config.penalty_k * (change - 1))
    window = np.outer(*map(np.hanning, scores.shape))
    ranks = (1 - config.window_influence) * penalised + config.window_influence * window
    best = np.unravel_index(ranks.argmax(), ranks.shape)
    box, size_rate = candidates[best], config.size_rate * penalised[best]
    resize = box[2:] - last_sides
    if config.smoothing == "corner":
        box = np.concatenate([box[:2], last_sides + size_rate**2 * resize])
    else:
        box = boxes.from_centre(boxes.centre(box), last_sides + size_rate * resize)
    return box, float(scores[best])


def place_in_frame(box: np.ndarray, frame: Size, whole_pixels: bool) -> np.ndarray:
    """Keep a box inside the frame, and large enough to crop."""
    return boxes.kept_usable(boxes.slid_inside(box.round(), frame) if whole_pixels else box, frame)


def _shape_change(sides: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Return the factor by which the scale changes, times that of the aspect ratio."""

    def shape(sides: np.ndarray) -> np.ndarray:
        scale = np.sqrt((sides + sides.mean(-1, keepdims=True)).prod(-1))
        return np.stack([scale, sides[..., 0] / sides[..., 1]], -1)

    ratios = shape(np.maximum(sides, 1e-3)) / shape(last)
    return np.maximum(ratios, 1 / ratios).prod(-1)

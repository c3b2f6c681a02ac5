"""Where to look for a lost target: ever further from its last place, up to the whole frame."""

import math

import numpy as np

from recipes.tracking.geometry import Size, boxes

FRAMES_PER_SWEEP = 8
_MIN_WINDOWS, _MAX_WINDOWS = 8, 64


def sweep_boxes(last: np.ndarray, frame: Size, context: float, frames_lost: int) -> np.ndarray:
    """The boxes to search around in one frame, `[count, 4]`, each of the target's last size.

    Their search regions overlap by half, and cover the frame once in `FRAMES_PER_SWEEP` frames,
    nearest first. A target so small that this needs over 64 in a frame takes longer.

    Args:
        last: The target's last confident box.
        frame: The frame's size.
        context: The margin of a search region on each side, in box sizes.
        frames_lost: How many frames have been swept since the target was lost.
    """
    counts = np.ceil(frame / ((0.5 + context) * last[2:])).astype(int)
    axes = [(np.arange(n) + 0.5) * side / n for n, side in zip(counts, frame, strict=True)]
    centres = np.stack(np.meshgrid(*axes), -1).reshape(-1, 2)
    centres = centres[np.linalg.norm(centres - boxes.centre(last), axis=1).argsort(kind="stable")]
    per_frame = min(max(math.ceil(len(centres) / FRAMES_PER_SWEEP), _MIN_WINDOWS), _MAX_WINDOWS)
    first = per_frame * (frames_lost % math.ceil(len(centres) / per_frame))
    chosen = centres[first : first + per_frame]
    return boxes.from_centre(chosen, np.broadcast_to(last[2:], chosen.shape))

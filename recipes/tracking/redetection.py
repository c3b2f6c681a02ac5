"""Re-detection: searching the frame for a lost target, while guarding against look-alikes."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from recipes.tracking import boxes, decoding
from recipes.tracking.boxes import Size
from recipes.tracking.config import TrackerConfig

Found = tuple[np.ndarray, float]
"""A box and its confidence."""
Search = Callable[[np.ndarray, bool], list[Found]]
"""A search of this frame around each of `[count, 4]` boxes. The flag favours places near them."""

# A target that is unclear for a moment is most often still where it was.
_FRAMES_BEFORE_SWEEP = 3
_FRAMES_TO_CONFIRM = 15
FRAMES_PER_SWEEP = 8
_MIN_WINDOWS, _MAX_WINDOWS = 8, 64


@dataclass
class Redetector:
    """One target's re-detection state, while it is lost and until it is confirmed elsewhere.

    Args:
        config: The inference settings.
        context: The margin of a search region on each side, in box sizes.
        confident_box: The target's last confident box.
    """

    config: TrackerConfig
    context: float
    confident_box: np.ndarray
    frames_lost: int = 0
    former_box: np.ndarray | None = None
    """The box that an unconfirmed re-detection replaced. It is tracked too."""
    frames_unconfirmed: int = 0

    def revise(self, local: Found, search: Search, frame: Size) -> Found:
        """Return the frame's box and confidence, given what was found around the last box."""
        box, confidence = self._reconsider(local, search)
        if confidence < self.config.lost_below:
            box, confidence = self._sweep((box, confidence), search, frame) or (box, confidence)
        if confidence >= self.config.lost_below:
            self.confident_box, self.frames_lost = box, 0
            return box, confidence
        self.frames_lost += 1
        # The size that is predicted on background means nothing, so it stays.
        box = boxes.from_centre(boxes.centre(box), self.confident_box[2:])
        return decoding.place_in_frame(box, frame, self.config.whole_pixels), confidence

    def _sweep(self, guess: Found, search: Search, frame: Size) -> Found | None:
        if (sweeps := self.frames_lost - _FRAMES_BEFORE_SWEEP) < 0:
            return None
        places = sweep_boxes(self.confident_box, frame, self.context, sweeps)
        best, _ = max(search(places, False), key=lambda found: found[1])
        # Search again with the candidate in the centre, where the score is most reliable.
        ((box, confidence),) = search(best[None], False)
        # The more confident the local guess is, the higher a re-detection must score.
        thresholds = self.config.lost_below, self._found_threshold
        if confidence < np.interp(guess[1], (0, self.config.lost_below), thresholds):
            return None
        self.former_box, self.frames_unconfirmed = guess[0], 0
        return box, confidence

    def _reconsider(self, local: Found, search: Search) -> Found:
        """Go back to where the target was lost, if it reappears there before it is confirmed."""
        if self.former_box is None:
            return local
        ((box, confidence),) = search(self.former_box[None], True)
        is_back = confidence >= self._found_threshold
        self.frames_unconfirmed += 1
        is_decided = is_back or self.frames_unconfirmed >= _FRAMES_TO_CONFIRM
        self.former_box = None if is_decided else box
        return (box, confidence) if is_back else local

    @property
    def _found_threshold(self) -> float:
        return max(self.config.found_above, self.config.lost_below)


def sweep_boxes(last: np.ndarray, frame: Size, context: float, frames_lost: int) -> np.ndarray:
    """Return the `[count, 4]` boxes to search around in one frame, of the target's last size.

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

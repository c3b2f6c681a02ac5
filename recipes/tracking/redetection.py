"""Finding a lost target again, without being taken in by a look-alike."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from recipes.tracking.config import TrackerConfig
from recipes.tracking.geometry import Size, boxes, decoding, sweep

Found = tuple[np.ndarray, float]
"""A box and its confidence."""
Search = Callable[[np.ndarray, bool], list[Found]]
"""Searches this frame around each of `[count, 4]` boxes. The flag favours places near them."""

# A target that is unclear for a moment is most often still where it was.
_FRAMES_BEFORE_SWEEP = 3
_TRIAL_FRAMES = 15


@dataclass
class Redetector:
    """One target's search, while it is lost and for some frames after it is found elsewhere.

    Args:
        config: The inference settings.
        context: The margin of a search region on each side, in box sizes.
        sure_box: The target's last confident box.
    """

    config: TrackerConfig
    context: float
    sure_box: np.ndarray
    frames_lost: int = 0
    former_box: np.ndarray | None = None
    """While a find is on trial: the box that it replaced, which is followed too."""
    frames_on_trial: int = 0

    def revise(self, local: Found, search: Search, frame: Size) -> Found:
        """The frame's result, given what was found around the last box."""
        box, confidence = self._reconsider(local, search)
        if confidence < self.config.lost_below:
            box, confidence = self._sweep((box, confidence), search, frame) or (box, confidence)
        if confidence >= self.config.lost_below:
            self.sure_box, self.frames_lost = box, 0
            return box, confidence
        self.frames_lost += 1
        # The size that is predicted on background means nothing, so it stays.
        box = boxes.from_centre(boxes.centre(box), self.sure_box[2:])
        return decoding.place_in_frame(box, frame, self.config.whole_pixels), confidence

    def _sweep(self, guess: Found, search: Search, frame: Size) -> Found | None:
        if (sweeps := self.frames_lost - _FRAMES_BEFORE_SWEEP) < 0:
            return None
        places = sweep.sweep_boxes(self.sure_box, frame, self.context, sweeps)
        best, _ = max(search(places, False), key=lambda found: found[1])
        # A second look, with the candidate in the centre, where the score is most reliable.
        ((box, confidence),) = search(best[None], False)
        # The likelier the guess is to be the target after all, the more a find must show.
        bars = self.config.lost_below, self._least_for_a_find
        if confidence < np.interp(guess[1], (0, self.config.lost_below), bars):
            return None
        self.former_box, self.frames_on_trial = guess[0], 0
        return box, confidence

    def _reconsider(self, local: Found, search: Search) -> Found:
        """If the target shows again where it was lost, then the find was a look-alike."""
        if self.former_box is None:
            return local
        ((box, confidence),) = search(self.former_box[None], True)
        is_back = confidence >= self._least_for_a_find
        self.frames_on_trial += 1
        self.former_box = None if is_back or self.frames_on_trial >= _TRIAL_FRAMES else box
        return (box, confidence) if is_back else local

    @property
    def _least_for_a_find(self) -> float:
        return max(self.config.found_above, self.config.lost_below)

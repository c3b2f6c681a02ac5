"""Re-detection: searching the frame for a lost target, while guarding against look-alikes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recipes.tracking import boxes, decoding
from recipes.tracking.boxes import Size
from recipes.tracking.config import TrackerConfig


class Found(NamedTuple):
    """The best box of one search."""

    box: np.ndarray
    confidence: float
    parts: np.ndarray | None = None
    """Its appearance."""


Search = Callable[[np.ndarray, bool], list[Found]]
"""A search of this frame around each of `[count, 4]` boxes. The flag favours places near them."""

# A target that is unclear for a moment is most often still where it was.
_FRAMES_BEFORE_SWEEP = 3
_FRAMES_TO_CONFIRM = 15
# With the search around the last box, a frame then costs under five ordinary ones.
EXTRA_SEARCHES = 3
# A sweep takes in this much more than a usual search region. The network knows smaller targets too.
_ZOOM_OUT = 1.3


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
    regions_swept: int = 0
    candidate: np.ndarray | None = None
    """The likeliest place that the last frame's sweep found."""

    def revise(self, local: Found, search: Search, frame: Size) -> Found:
        """Return the frame's box and confidence, given what was found around the last box."""
        budget = EXTRA_SEARCHES - (self.former_box is not None)
        found = self._reconsider(local, search)
        if found.confidence < self.config.lost_below and self.frames_lost >= _FRAMES_BEFORE_SWEEP:
            found = self._sweep(found, search, frame, budget) or found
        if found.confidence >= self.config.lost_below:
            self.confident_box, self.candidate = found.box, None
            self.frames_lost = self.regions_swept = 0
            return found
        self.frames_lost += 1
        # A target that turns or bends scores low for a while, and its box must follow its shape.
        if found.confidence >= self.config.gone_below:
            return found
        # The size that is predicted on background means nothing, so it stays.
        box = self._at_known_size(found.box)
        return found._replace(box=decoding.place_in_frame(box, frame, self.config.whole_pixels))

    def _sweep(self, guess: Found, search: Search, frame: Size, budget: int) -> Found | None:
        """Check the last frame's candidate, and search the next regions for a new one."""
        if self.candidate is not None:
            # The score is most reliable with the target in the centre, at its usual size.
            (found,) = search(self.candidate[None], False)
            # The more confident the local guess is, the higher a re-detection must score.
            lost_below = self.config.lost_below
            least = np.interp(
                guess.confidence, (0, lost_below), (lost_below, self._found_threshold)
            )
            if found.confidence >= least:
                self.former_box, self.frames_unconfirmed = guess.box, 0
                return found
            budget -= 1
        places = sweep_boxes(self.confident_box, frame, self.context)
        turns = self.regions_swept + np.arange(min(budget, len(places)))
        self.regions_swept += len(turns)
        best = max(search(places[turns % len(places)], False), key=lambda one: one.confidence)
        is_promising = best.confidence > max(guess.confidence, self.config.gone_below)
        self.candidate = self._at_known_size(best.box) if is_promising else None
        return None

    def _reconsider(self, local: Found, search: Search) -> Found:
        """Go back to where the target was lost, if it reappears there before it is confirmed."""
        if self.former_box is None:
            return local
        (former,) = search(self.former_box[None], True)
        is_back = former.confidence >= self._found_threshold
        self.frames_unconfirmed += 1
        is_decided = is_back or self.frames_unconfirmed >= _FRAMES_TO_CONFIRM
        self.former_box = None if is_decided else former.box
        return former if is_back else local

    def _at_known_size(self, box: np.ndarray) -> np.ndarray:
        return boxes.from_centre(boxes.centre(box), self.confident_box[2:])

    @property
    def _found_threshold(self) -> float:
        return max(self.config.found_above, self.config.lost_below)


def sweep_boxes(last: np.ndarray, frame: Size, context: float) -> np.ndarray:
    """Return the `[count, 4]` boxes whose search regions cover the frame, nearest first.

    Neighbours overlap by more than the target, so that it lies whole in one of them.

    Args:
        last: The target's last confident box.
        frame: The frame's size.
        context: The margin of a search region on each side, in box sizes.
    """
    sides = _ZOOM_OUT * last[2:]
    counts = np.ceil(frame / (max(2 * context, 1) * sides)).astype(int)
    axes = [(np.arange(n) + 0.5) * side / n for n, side in zip(counts, frame, strict=True)]
    centres = np.stack(np.meshgrid(*axes), -1).reshape(-1, 2)
    centres = centres[np.linalg.norm(centres - boxes.centre(last), axis=1).argsort(kind="stable")]
    return boxes.from_centre(centres, np.broadcast_to(sides, centres.shape))

"""One pass of the tracker through whole clips, and what it amounts to."""

import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from recipes.tracking import drawing, metrics
from recipes.tracking.config import Protocol
from recipes.tracking.data.clips import Clip
from recipes.tracking.online import Tracker
from toolkit import Evaluation, SkipSample, distributed, require

_THUMBNAILS = 6


@dataclass
class Attempt:
    """The tracker's run through one clip."""

    name: str
    boxes: np.ndarray
    """`[frames, 4]`; zeros before the target's first usable frame."""
    seconds: np.ndarray
    """The tracker's time on each frame, without decoding it."""
    scores: metrics.Scores | None
    thumbnails: list[np.ndarray]


def follow(tracker: Tracker, clip: Clip, protocol: Protocol, illustrate: bool = False) -> Attempt:
    """Start from the first box, and never reset."""
    track, start = clip.track, clip.track.usable[0]
    count, number = len(track.boxes), -1
    predicted, seconds, thumbnails = np.zeros((count, 4)), np.zeros(count), []
    shown = np.linspace(start, count - 1, _THUMBNAILS * illustrate).astype(int)
    for number, frame in itertools.islice(enumerate(clip.frames()), start, None):
        truth, began = track.boxes[number], time.perf_counter()
        sighting = tracker.init(frame, truth) if number == start else tracker.update(frame)
        predicted[number], seconds[number] = sighting.box, time.perf_counter() - began
        if number in shown:
            thumbnails.append(drawing.thumbnail(frame, sighting, truth))
    if number < count - 1:
        raise SkipSample(f"{track.name} ends after {number + 1} of its {count} frames")
    scores = metrics.score(predicted, track, protocol)
    return Attempt(track.name, predicted, seconds, scores, thumbnails)


def gather(own: Mapping[int, Attempt]) -> list[Attempt]:
    """Every process's attempts, in the data's order. Every process must call it."""
    merged = {index: one for part in distributed.all_gather(own) for index, one in part.items()}
    require(merged, "none of the validation clips could be read")
    return [merged[index] for index in sorted(merged)]


def summarise(attempts: Sequence[Attempt], protocol: Protocol, timed: bool = False) -> Evaluation:
    """Times are left out of validations, so that two equal runs log the same values."""

    def values(group: Sequence[Attempt]) -> dict[str, float]:
        scores = [one.scores for one in group if one.scores]
        means = metrics.summarise(metrics.combine(scores, protocol), protocol) if scores else {}
        seconds = np.concatenate([one.seconds for one in group])
        return means | ({"fps": float(np.mean(1 / seconds[seconds > 0]))} if timed else {})

    tasks = [
        {"name": one.name, "frames": len(one.boxes), "protocol": protocol, **values([one])}
        for one in attempts
    ]
    return Evaluation(tasks, {**values(attempts), "num_tasks_evaled": len(tasks)})

"""Carrying on past frames that cannot be read, so that later frames keep their numbers."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from toolkit import SkipSample, logger

_MAX_NAMED = 5


def fill_gaps(
    frames: Iterable[tuple[int, np.ndarray]], path: Path, start: int, count: int
) -> Iterator[np.ndarray]:
    """Every frame from number `start` on, and a warning that names the missing ones.

    Args:
        frames: The readable frames with their numbers, in order. A missing frame repeats the one
            before it, or the first readable one.
        path: The video or folder, for messages.
        start: The number of the first frame to give, from 0.
        count: How many frames `path` is known to have.
    """
    missing: list[int] = []
    expected, last = start, None
    try:
        for number, frame in frames:
            for gap in range(expected, number):
                missing.append(gap)
                yield frame if last is None else last
            if number >= expected:
                expected = number + 1
                yield frame
            last = frame
        if last is None:
            raise SkipSample(f"{path} has no frame that can be read")
        for gap in range(expected, count):
            missing.append(gap)
            yield last
    finally:
        if missing:
            named = ", ".join(str(number + 1) for number in missing[:_MAX_NAMED])
            more = f" and {len(missing) - _MAX_NAMED} more" * (len(missing) > _MAX_NAMED)
            logger.warning(
                f"{path}: frame {named}{more} cannot be read; a neighbour stands in for each",
                extra={"all_processes": True},
            )

"""A clip is one target's frames and boxes, whether recorded or made from photos."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image

from recipes.tracking.data.frames import Frames
from recipes.tracking.geometry import Size, boxes, crops
from toolkit.data import open_image, to_rgb


@dataclass
class Track:
    """One target's annotations."""

    name: str
    sequence: str
    """The video or image that it is in. Tracks that share this stay on one side of a split."""
    size: Size
    boxes: np.ndarray
    """`[frames, 4]` as annotated, and NaN where they are not."""
    absent: np.ndarray
    """`[frames]`: flagged as hidden or out of view."""

    @cached_property
    def usable(self) -> np.ndarray:
        """The numbers of the frames in which the target can be cropped."""
        return np.flatnonzero(boxes.is_usable(self.boxes, self.size) & ~self.absent)


class Clip(Protocol):
    """A track with its pixels: whole frames for evaluation, and crops for training."""

    track: Track

    def frames(self) -> Iterator[np.ndarray]: ...

    def crop(self, number: int, region: np.ndarray, size: Size) -> np.ndarray: ...


@dataclass
class Recording:
    """An annotated video or image sequence on disk."""

    track: Track
    source: Frames
    cache: Path
    _decoded: dict[int, Image.Image] = field(default_factory=dict)

    def frames(self) -> Iterator[np.ndarray]:
        return (frame for _, frame in zip(self.track.boxes, self.source, strict=False))

    def crop(self, number: int, region: np.ndarray, size: Size) -> np.ndarray:
        if number not in self._decoded:
            self._decoded = {number: open_image(self.source.file_of(number, self.cache))}
        frame = self._decoded[number]
        # Convert only the part that is needed: the whole frame would take as long as decoding it.
        part = boxes.kept_usable(region.round() + np.array([-2, -2, 4, 4]), frame.size).astype(int)
        pixels = to_rgb(frame.crop((*part[:2], *(part[:2] + part[2:]))))
        fill = crops.mean_colour(to_rgb(frame.resize((16, 16), Image.Resampling.NEAREST)))
        return crops.crop(pixels, region - np.array([*part[:2], 0, 0]), size, fill)

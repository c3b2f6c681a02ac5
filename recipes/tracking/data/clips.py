"""Clips: one target's boxes with its frames, and the training crops that are cut from them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Protocol

import cv2
import numpy as np
from PIL import Image

from recipes.tracking import boxes, crops
from recipes.tracking.boxes import Size
from recipes.tracking.config import Config
from recipes.tracking.data.frames import Frames
from recipes.tracking.data.video import Video, cache_key, write_cached
from toolkit import UserError
from toolkit.data import open_image, to_rgb

_PATCH_QUALITY, _ROUNDING = 90, 1e-6
# Few search crops are both wide and far off centre, and a patch of half the area holds the rest.
_USUAL_REACH = 0.68


@dataclass
class Track:
    """One target's annotations."""

    name: str
    sequence: str
    """The video or image that it is in. Tracks that share this stay on one side of a split."""
    size: Size
    boxes: np.ndarray
    """The annotated boxes, `[frames, 4]`. A frame without one has NaN."""
    absent: np.ndarray
    """A mask of the frames that are flagged as hidden or out of view."""

    def visible_box(self, frame: int) -> np.ndarray:
        """Return the part of a frame's box that lies inside that frame."""
        return boxes.visible_part(self.boxes[frame], self.size)

    @cached_property
    def usable(self) -> np.ndarray:
        """The numbers of the frames in which the target can be cropped."""
        return np.flatnonzero(boxes.is_usable(self.boxes, self.size) & ~self.absent)


Annotated = tuple[Track, Frames]


class Clip(Protocol):
    """A track with its pixels: whole frames for evaluation, and crops for training."""

    track: Track

    def frames(self) -> Iterator[np.ndarray]: ...

    def crop(self, number: int, region: np.ndarray, size: Size) -> np.ndarray: ...


class Patch(NamedTuple):
    """The surroundings of a box that one kind of crop can reach. It decodes faster than a frame."""

    margin: float
    """The margin on each side, in box sizes."""
    box_side: float
    """The side in pixels at which tracking sees a box. A larger box is shrunk to it."""


def patches_for(config: Config) -> list[Patch]:
    """Return the patches that hold any template, most search crops, and all search crops."""
    model, pairs = config.model, config.pairs
    jitter, template, search = pairs.dynamic_jitter, model.template_context, model.search_context
    template_reach = jitter + np.exp(2 * jitter) * (0.5 + template)
    widest = 0.5 + pairs.context + pairs.context_range / 2
    search_reach = widest * (pairs.shift + (1 + pairs.scale) / 2)
    search_side = model.search_size / (1 + 2 * search)
    return [
        Patch(template_reach - 0.5, model.template_size / (1 + 2 * template)),
        Patch(_USUAL_REACH * search_reach - 0.5, search_side),
        Patch(search_reach - 0.5, search_side),
    ]


@dataclass
class Recording:
    """An annotated video or image sequence on disk."""

    track: Track
    source: Frames
    cache: Path
    patches: Sequence[Patch] = ()
    """The cached patches to crop from. A crop that fits none of them comes from the frame."""
    _decoded: dict[int, Image.Image] = field(default_factory=dict)

    def frames(self) -> Iterator[np.ndarray]:
        return islice(self.source, len(self.track.boxes))

    def crop(self, number: int, region: np.ndarray, size: Size) -> np.ndarray:
        box = self.track.visible_box(number)
        reach = (np.abs(boxes.centre(region) - boxes.centre(box)) + region[2:] / 2) / box[2:]
        for margin, box_side in self.patches:
            if reach.max() - 0.5 - _ROUNDING <= margin:
                area = _in_whole_pixels(boxes.with_context(box, margin))
                width, height = np.ceil(area[2:] * np.minimum(box_side / box[2:], 1)).astype(int)
                pixels = self._cached_patch(number, area, (int(width), int(height)))
                return crops.crop(pixels, boxes.to_crop(region, area, crops.size_of(pixels)), size)
        return self._crop_frame(number, region, size)

    def _crop_frame(self, number: int, region: np.ndarray, size: Size) -> np.ndarray:
        if number not in self._decoded:
            self._decoded = {number: open_image(self.source.file_of(number, self.cache))}
        frame = self._decoded[number]
        # Convert only the part that is needed: the whole frame would take as long as decoding it.
        part = boxes.kept_usable(_in_whole_pixels(region), frame.size).astype(int)
        pixels = to_rgb(frame.crop((*part[:2], *(part[:2] + part[2:]))))
        fill = crops.mean_colour(to_rgb(frame.resize((16, 16), Image.Resampling.NEAREST)))
        return crops.crop(pixels, region - np.array([*part[:2], 0, 0]), size, fill)

    def _cached_patch(self, number: int, area: np.ndarray, size: Size) -> np.ndarray:
        """Return a patch as decoded from its JPEG, so that cold and warm caches give equal bits."""
        source = self.source
        file = source.path if isinstance(source, Video) else source.path / source.names[number]
        key = cache_key(file, number, *area, *size)
        path = self.cache / f"patches/{key[:3]}/{key}.jpg"
        if (pixels := _read(path)) is None:
            write_cached(path, self._crop_frame(number, area, size), _PATCH_QUALITY)
            pixels = _read(path)
        if pixels is None:
            raise UserError(f"cannot read back {path}; see --cache_dir")
        return pixels


def _in_whole_pixels(region: np.ndarray) -> np.ndarray:
    """Round a region, and add a rim of two pixels for interpolation to read."""
    return region.round() + np.array([-2, -2, 4, 4])


def _read(path: Path) -> np.ndarray | None:
    """Decode a cached patch. Return None if it is missing, or a power cut left it incomplete."""
    with suppress(OSError, cv2.error):
        return cv2.imdecode(np.frombuffer(path.read_bytes(), np.uint8), cv2.IMREAD_COLOR_RGB)
    return None

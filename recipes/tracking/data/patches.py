"""Training crops from cached patches around the target, which decode faster than whole frames."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from recipes.tracking.config import Config
from recipes.tracking.data.cache import cache_key, write_cached
from recipes.tracking.data.clips import Recording
from recipes.tracking.data.video import Video
from recipes.tracking.geometry import Size, boxes, crops
from toolkit import UserError

MIN_FRAME_PIXELS = 500_000
"""Smaller frames decode about as fast as their patches would."""
_QUALITY, _ROUNDING = 90, 1e-6
# Few search crops are both wide and far off centre, and a patch of half the area holds the rest.
_USUAL_REACH = 0.68


class Patch(NamedTuple):
    """The surroundings of a box that one kind of crop can reach."""

    margin: float
    """On each side, in box sizes."""
    box_side: float
    """A larger box is shrunk to this many pixels: the size at which tracking sees it."""


def patches_for(config: Config) -> list[Patch]:
    """From small to large: patches that hold any template, most search crops, and all of them."""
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


class Patched:
    """A recording whose crops come from patches. They are equal whether cached already or not."""

    def __init__(self, recording: Recording, patches: list[Patch]) -> None:
        self._recording, self._patches, self.track = recording, patches, recording.track

    def frames(self) -> Iterator[np.ndarray]:
        return self._recording.frames()

    def crop(self, number: int, region: np.ndarray, size: Size) -> np.ndarray:
        box = boxes.visible_part(self.track.boxes[number], self.track.size)
        reach = (np.abs(boxes.centre(region) - boxes.centre(box)) + region[2:] / 2) / box[2:]
        needed = reach.max() - 0.5 - _ROUNDING
        for margin, box_side in self._patches:
            if needed <= margin:
                # Whole pixels, so that a patch that is not shrunk is a plain copy.
                area = boxes.with_context(box, margin).round() + np.array([-2, -2, 4, 4])
                width, height = np.ceil(area[2:] * np.minimum(box_side / box[2:], 1)).astype(int)
                pixels = self._pixels(number, area, (int(width), int(height)))
                within = boxes.to_crop(region, area, crops.size_of(pixels))
                return crops.crop(pixels, within, size)
        return self._recording.crop(number, region, size)

    def _pixels(self, number: int, area: np.ndarray, size: Size) -> np.ndarray:
        source = self._recording.source
        file = source.path if isinstance(source, Video) else source.path / source.names[number]
        key = cache_key(file, number, *area, *size)
        path = self._recording.cache / f"patches/{key[:3]}/{key}.jpg"
        if (pixels := _read(path)) is None:
            write_cached(path, self._recording.crop(number, area, size), _QUALITY)
            pixels = _read(path)
        if pixels is None:
            raise UserError(f"cannot read back {path}; see --cache_dir")
        return pixels


def _read(path: Path) -> np.ndarray | None:
    """None if the file is missing, or was left incomplete by a power cut."""
    with suppress(OSError, cv2.error):
        return cv2.imdecode(np.frombuffer(path.read_bytes(), np.uint8), cv2.IMREAD_COLOR_RGB)
    return None

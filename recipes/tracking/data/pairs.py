"""Training samples: templates of a target, and a search crop that may hold it."""

from typing import Any

import numpy as np
from numpy.random import Generator

from recipes.tracking import boxes
from recipes.tracking.config import Config
from recipes.tracking.data.augment import augment
from recipes.tracking.data.clips import Clip, Recording, Track, patches_for
from recipes.tracking.data.scenes import Scene
from recipes.tracking.data.sources import Mix
from toolkit import Draw

# Smaller frames decode about as fast as their cached patches would.
_MIN_PIXELS_TO_CACHE = 500_000


class Pairs:
    """The loader's transform. It ignores the loader's item, and draws from the mix by weight."""

    def __init__(self, mix: Mix, config: Config) -> None:
        self._mix, self._model, self._config = mix, config.model, config.pairs
        self._patches = patches_for(config) if config.pairs.cache_crops else []
        self.epoch = range(sum(len(collection) for collection, _ in mix))
        """The loader's items. An epoch has a sample for each track and photo."""

    def __call__(self, _: object, draw: Draw) -> dict[str, Any]:
        rng = draw.rng
        clip, frame_gap = self._draw_clip(rng)
        first, between, last = draw_frames(clip.track, frame_gap, rng)
        draw.names.append(clip.track.name)
        crops = {
            "template": self._template(clip, first, 0.0, rng),
            "dynamic_template": self._template(clip, between, self._config.dynamic_jitter, rng),
        }
        if self._model.dynamic_search:
            region = self._search_region(clip.track, between, rng)
            crops["dynamic_search"] = self._search(clip, between, region)

        side, region = self._model.search_size, self._search_region(clip.track, last, rng)
        box = boxes.to_crop(clip.track.visible_box(last), region, side)
        is_negative = rng.random() < self._config.negatives
        if is_negative:
            clip, last, region = self._without_target(clip, last, region, rng)
        crops["search"] = self._search(clip, last, region)
        return {
            **dict(zip(crops, augment(list(crops.values()), rng), strict=True)),
            "box": boxes.kept_usable(box, (side, side)).astype(np.float32),
            "present": not is_negative and bool(boxes.is_usable(box, (side, side))),
        }

    def _draw_clip(self, rng: Generator) -> tuple[Clip, int]:
        weights = np.array([source.weight for _, source in self._mix])
        collection, source = self._mix[rng.choice(len(weights), p=weights / weights.sum())]
        clip = collection.clip(int(rng.integers(len(collection))), rng)
        if isinstance(clip, Recording) and np.prod(clip.track.size) >= _MIN_PIXELS_TO_CACHE:
            clip.patches = self._patches
        return clip, source.frame_gap

    def _without_target(
        self, clip: Clip, frame: int, region: np.ndarray, rng: Generator
    ) -> tuple[Clip, int, np.ndarray]:
        """Draw a negative: the target's emptied place, another sequence, or a region beside it."""
        vanished = self._config.vanished
        if vanished and isinstance(clip, Scene) and clip.target and rng.random() < vanished:
            return clip.without_target(), frame, region
        if rng.random() < 0.5:
            other, _ = self._draw_clip(rng)
            if other.track.sequence != clip.track.sequence:
                frame = int(rng.choice(other.track.usable))
                return other, frame, self._search_region(other.track, frame, rng)
        box, axis, beside = clip.track.visible_box(frame), rng.integers(2), region.copy()
        has_room_after = boxes.centre(box)[axis] < clip.track.size[axis] / 2
        beside[axis] = box[axis] + (box[axis + 2] if has_room_after else -region[axis + 2])
        return clip, frame, beside

    def _template(self, clip: Clip, frame: int, jitter: float, rng: Generator) -> np.ndarray:
        box = clip.track.visible_box(frame)
        shift, growth = rng.uniform(-jitter, jitter, (2, 2))
        box = boxes.from_centre(boxes.centre(box) + shift * box[2:], box[2:] * np.exp(2 * growth))
        side = self._model.template_size
        return clip.crop(frame, boxes.with_context(box, self._model.template_context), (side, side))

    def _search(self, clip: Clip, frame: int, region: np.ndarray) -> np.ndarray:
        return clip.crop(frame, region, (self._model.search_size, self._model.search_size))

    def _search_region(self, track: Track, frame: int, rng: Generator) -> np.ndarray:
        box, config = track.visible_box(frame), self._config
        margin = config.context + config.context_range * rng.uniform(-0.5, 0.5)
        sides = boxes.with_context(box, margin)[2:] / 2
        shift, growth = rng.uniform(-1, 1, (2, 2)) * [[config.shift], [config.scale]]
        return boxes.from_centre(boxes.centre(box) + shift * sides, (1 + growth) * sides)


def draw_frames(track: Track, frame_gap: int, rng: Generator) -> tuple[int, int, int]:
    """Draw the frames of the template, the dynamic crops and the search crop, in time order."""
    usable = track.usable
    corners, sides = track.boxes[usable, :2], track.boxes[usable, 2:]
    # A template should show the whole target, which a box that touches the edge may not.
    whole = usable[((corners > 0) & (corners + sides < np.subtract(track.size, 1))).all(axis=1)]
    first = rng.choice(whole if len(whole) else usable)
    last = rng.choice(usable[(usable >= first) & (usable <= first + frame_gap)])
    between = rng.choice(usable[(usable >= first) & (usable <= last)])
    return int(first), int(between), int(last)

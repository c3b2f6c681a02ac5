"""Synthetic clips made from still images. A crop is rendered directly, without its frame."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from recipes.tracking.data import sprites
from recipes.tracking.data.clips import Clip, Track
from recipes.tracking.data.sprites import FRAME_COUNT, Sprite, Texture, log_uniform, random_paths
from recipes.tracking.geometry import Size, boxes, crops

FRAME_SIZE = (400, 300)
_TARGET_SIDES = (14, 110)
_IN_PLACE_SHARE = 0.25
_MAX_DISTRACTORS = 4


@dataclass
class Scene:
    """A target that moves, turns and bends among others, in front of a moving photo."""

    track: Track
    layers: list[Sprite]
    """From back to front."""
    target: Sprite | None = None
    """The layer that is the target, unless that is a part of the backdrop."""

    def without_target(self) -> "Scene":
        return Scene(self.track, [layer for layer in self.layers if layer is not self.target])

    def frames(self) -> Iterator[np.ndarray]:
        whole = np.array([0, 0, *FRAME_SIZE], float)
        return (self.crop(number, whole, FRAME_SIZE) for number in range(FRAME_COUNT))

    def crop(self, number: int, region: np.ndarray, size: Size) -> np.ndarray:
        # Render at no more than the frame's resolution, so that an enlarged small target is as
        # blurred as in real video.
        width, height = np.clip(region[2:].round().astype(int), 1, size).tolist()
        scale = (width, height) / region[2:]
        view = sprites.affine(scale, shift=-region[:2] * scale)
        canvas = np.empty((height, width, 3), np.uint8)
        for layer in self.layers:
            layer.paint(canvas, number, view)
        frame = boxes.to_crop(np.array([0, 0, *FRAME_SIZE]), region, (width, height))
        left, top, wide, high = boxes.visible_part(frame, (width, height)).round().astype(int)
        if not (wide and high):
            return np.full((*size[::-1], 3), crops.mean_colour(canvas), np.uint8)
        seen = canvas[top : top + high, left : left + wide]
        return crops.crop(seen, np.array([-left, -top, width, height], float), size)


def make_scene(
    name: str, image: np.ndarray, other_image: Callable[[], np.ndarray], rng: np.random.Generator
) -> Scene:
    """The target comes from `image`: cut out and pasted, or followed where it stands."""
    aspect = np.exp(rng.normal(-0.15, 0.45))
    sides = log_uniform(rng, *_TARGET_SIDES) * aspect ** np.array([0.5, -0.5])
    reach = np.minimum(rng.uniform(0.5, 3) * sides.mean(), 0.35 * np.array(FRAME_SIZE))
    path = np.array(FRAME_SIZE) / 2 + reach * random_paths(rng, 2, pace=rng.uniform(0.1, 0.4))
    texture = Texture.choose(image, sides, rng)
    if is_in_place := rng.random() < _IN_PLACE_SHARE:
        pose = sprites.moving_pose(path, sides, rng, agility=0.5)
        target = sprites.cut_out([texture], pose, rng, is_rigid=True)
        behind, front = [Sprite([texture], pose)], []
    else:
        others = [
            Texture.choose(image if rng.random() < 0.7 else other_image(), sides, rng)
            for _ in range(rng.choice([0, 0, 1, 2, 3]))
        ]
        target = sprites.cut_out([texture, *others], sprites.moving_pose(path, sides, rng), rng)
        behind, front = [_backdrop(image if rng.random() < 0.3 else other_image(), rng)], [target]

    for _ in range(rng.integers(_MAX_DISTRACTORS + 1)):
        # Distractors, some of them look-alikes, so that a pasted edge does not identify the target.
        if rng.random() < 0.4:
            textures = [patch.nearby(rng) for patch in target.textures]
        else:
            textures = [Texture.choose(image if rng.random() < 0.5 else other_image(), sides, rng)]
        heading = rng.uniform(0, 2 * np.pi)
        offset = rng.uniform(0.9, 2) * np.array([np.cos(heading), np.sin(heading)])
        route = path + sides * (offset + 0.8 * random_paths(rng, 2, pace=0.15))
        pose = sprites.moving_pose(route, sides * log_uniform(rng, 0.6, 1.3, 2), rng)
        (front if rng.random() < 0.3 else behind).append(sprites.cut_out(textures, pose, rng))

    track = Track(name, name, FRAME_SIZE, target.boxes(), np.zeros(FRAME_COUNT, bool))
    return Scene(track, behind + front, None if is_in_place else target)


def _backdrop(image: np.ndarray, rng: np.random.Generator) -> Sprite:
    size = np.array(crops.size_of(image), float)
    path = np.array(FRAME_SIZE) * (0.5 + rng.uniform(0, 0.3) * random_paths(rng, 2, pace=0.1))
    sides = size * (FRAME_SIZE / size).max() * log_uniform(rng, 0.7, 2)
    texture = Texture(image, size * rng.uniform(0.25, 0.75, 2), size)
    return Sprite([texture], sprites.moving_pose(path, sides, rng, agility=0.1))


class Panned:
    """An annotated still, seen through a camera that drifts and zooms."""

    def __init__(self, still: Clip, rng: np.random.Generator) -> None:
        self._still, track = still, still.track
        middle = np.array(track.size) / 2 + track.boxes[0, 2:] / 2 * random_paths(rng, 2, pace=0.2)
        self._views = boxes.from_centre(middle, track.size * np.exp(0.2 * random_paths(rng, 1)))
        seen = boxes.to_crop(track.boxes, self._views, track.size)
        self.track = Track(track.name, track.sequence, track.size, seen, np.zeros(len(seen), bool))

    def frames(self) -> Iterator[np.ndarray]:
        return (self._still.crop(0, view, self.track.size) for view in self._views)

    def crop(self, number: int, region: np.ndarray, size: Size) -> np.ndarray:
        region = boxes.to_frame(region, self._views[number], self.track.size)
        return self._still.crop(0, region, size)

"""Synthetic clips made from still images. A crop is rendered directly, without its frame.

A scene is a stack of sprites. A sprite has its own coordinates, in which it spans about −0.5 to
0.5. Its pose maps them to the frame, and its textures map them to photos.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from einops import rearrange
from PIL import Image

from recipes.tracking import boxes, crops
from recipes.tracking.boxes import Size
from recipes.tracking.data.clips import Clip, Track
from toolkit.data import Photos, to_rgb

FRAME_COUNT = 40
_CORNERS = 16
_SUBPIXEL_BITS = 4
FRAME_SIZE = (400, 300)
_TARGET_SIDES = (14, 110)
_IN_PLACE_SHARE = 0.25
_MAX_DISTRACTORS = 4
_LONGEST_SIDE = 512
# Each process keeps this many decoded images, at up to 0.8 MB each.
_CACHED_IMAGES = 256


def log_uniform(rng: np.random.Generator, low: float, high: float, size: Any = None) -> Any:
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def random_paths(rng: np.random.Generator, count: int, pace: float = 0.15) -> np.ndarray:
    """Draw `[frames, count]` smooth paths between −1 and 1. `pace` is in radians per frame."""
    paces, phases = pace * rng.uniform(0.3, 1.7, (2, count)), rng.uniform(0, 2 * np.pi, (2, count))
    return np.sin(np.arange(FRAME_COUNT)[:, None, None] * paces + phases).mean(axis=1)


def affine(scale: np.ndarray, angle: Any = 0.0, shift: Any = 0.0) -> np.ndarray:
    """Return `[..., 3, 3]` matrices that scale, then rotate, then shift."""
    matrix = np.zeros((*scale.shape[:-1], 3, 3))
    cos, sin = np.cos(angle), np.sin(angle)
    matrix[..., 0, 0], matrix[..., 0, 1] = cos * scale[..., 0], -sin * scale[..., 1]
    matrix[..., 1, 0], matrix[..., 1, 1] = sin * scale[..., 0], cos * scale[..., 1]
    matrix[..., :2, 2], matrix[..., 2, 2] = shift, 1
    return matrix


def moving_pose(
    path: np.ndarray, sides: np.ndarray, rng: np.random.Generator, agility: float = 1.0
) -> np.ndarray:
    """Draw `[frames, 3, 3]` poses along `path`, with smooth random scale, stretch and rotation."""
    growth, stretch, turn = agility * random_paths(rng, 3, pace=0.1).T
    change = 0.5 * growth[:, None] + rng.uniform(0, 0.3) * stretch[:, None] * [1, -1]
    return affine(sides * np.exp(change), log_uniform(rng, 0.1, 1.5) * turn, path)


@dataclass
class Texture:
    """A patch of a photo. A negative width mirrors it."""

    image: np.ndarray
    centre: np.ndarray
    sides: np.ndarray

    @classmethod
    def choose(cls, image: np.ndarray, shape: np.ndarray, rng: np.random.Generator) -> "Texture":
        """Choose the highest-contrast of three random patches, as a flat one cannot be tracked."""
        size = np.array(crops.size_of(image))
        sides = shape * min(log_uniform(rng, 0.7, 2.2), (size / shape).min())
        corners = rng.random((3, 2)) * np.maximum(size - sides, 0)
        width, height = np.ceil(sides).astype(int)
        patches = [image[y : y + height : 3, x : x + width : 3] for x, y in corners.astype(int)]
        best = np.argmax([cv2.meanStdDev(patch)[1].sum() for patch in patches])
        return cls(image, corners[best] + sides / 2, sides * [rng.choice([-1, 1]), 1])

    def nearby(self, rng: np.random.Generator) -> "Texture":
        """Return an overlapping patch, which serves as a look-alike."""
        offset = rng.uniform(0.25, 0.7, 2) * rng.choice([-1, 1], 2)
        return Texture(self.image, self.centre + offset * self.sides, self.sides)


@dataclass
class Sprite:
    """A moving object with a texture for each part. One without outlines is a backdrop."""

    textures: list[Texture]
    pose: np.ndarray
    outlines: np.ndarray | None = None
    """Each part's polygon, `[frames, parts, corners, 2]`."""
    drift: np.ndarray | None = None
    """Each texture's slide in x and y and its brightness, `[frames, parts, 3]`."""

    def boxes(self) -> np.ndarray:
        assert self.outlines is not None
        points = rearrange(self.outlines, "frame part corner xy -> frame (part corner) xy")
        return boxes.enclosing(_transform_points(self.pose, points))

    def paint(self, canvas: np.ndarray, frame: int, view: np.ndarray) -> None:
        """Draw one frame of the sprite on `canvas`. `view` maps frame pixels to canvas pixels."""
        to_canvas, size = view @ self.pose[frame], crops.size_of(canvas)
        from_canvas = np.linalg.inv(to_canvas)
        if self.outlines is None or self.drift is None:
            canvas[:] = _sample(self.textures[0], 0.0, from_canvas, np.zeros(2), size)
            return
        polygons = _transform_points(to_canvas, self.outlines[frame])
        lows = np.maximum(polygons.min(axis=1) - 1, 0).astype(int)
        highs = np.minimum(polygons.max(axis=1) + 2, size).astype(int)
        for part in np.flatnonzero((highs > lows).all(axis=1)):
            low, high, drift = lows[part], highs[part], self.drift[frame, part]
            under = canvas[low[1] : high[1], low[0] : high[0]]
            over = _sample(self.textures[part], drift[:2], from_canvas, low, crops.size_of(under))
            alpha = _soft_mask(polygons[part] - low, under.shape[:2])
            lit = cv2.convertScaleAbs(over, alpha=drift[2])
            under[:] = cv2.blendLinear(lit, under, alpha, 1 - alpha)


def cut_out(
    textures: list[Texture], pose: np.ndarray, rng: np.random.Generator, is_rigid: bool = False
) -> Sprite:
    """Make a sprite with a blob for each texture: a body, and limbs that move about it."""
    parts, looseness = len(textures), 0.0 if is_rigid else rng.uniform(0.1, 1)

    def sway(*shape: int, pace: float) -> np.ndarray:
        return looseness * random_paths(rng, int(np.prod(shape)), pace).reshape(FRAME_COUNT, *shape)

    angles = np.linspace(0, 2 * np.pi, _CORNERS, endpoint=False)
    circle = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    # A blob ranges from a diamond through an ellipse to a rectangle, with a rippled edge.
    norms = np.linalg.norm(circle, log_uniform(rng, 1.3, 5), axis=-1, keepdims=True)
    harmonics = np.array([2, 3, 5])[:, None]
    ripples = np.cos(harmonics * angles + rng.uniform(0, 2 * np.pi, (3, 1))) / harmonics
    heights = looseness * rng.normal(0, 0.2, (parts, 3)) + 0.35 * sway(parts, 3, pace=0.25)
    outlines = 0.5 * circle / norms * np.exp(heights @ ripples)[..., None]

    extents, places = np.ones((parts, 2)), np.zeros((FRAME_COUNT, parts, 2))
    if parts > 1:
        extents = rng.uniform(0.2, 0.8, (parts, 2))
        extents[0] = rng.uniform(0.55, 0.9, 2)
        places = rng.uniform(-0.35, 0.35, (parts, 2)) + 0.2 * sway(parts, 2, pace=0.4)
        places[:, 0] = 0
    outlines = outlines * extents[:, None] + places[:, :, None]
    # A texture that slides under its outline looks like an object that turns away.
    slide = 0.35 * sway(parts, 2, pace=0.1) - places
    brightness = np.exp(0.3 * sway(parts, 1, pace=0.15))
    return Sprite(textures, pose, outlines, np.concatenate([slide, brightness], axis=-1))


def _transform_points(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    return points @ matrix[..., :2, :2].mT + matrix[..., None, :2, 2]


def _sample(
    texture: Texture, slide: Any, from_canvas: np.ndarray, corner: np.ndarray, size: Size
) -> np.ndarray:
    """Render the texture as seen in the canvas's rectangle of `size` at `corner`."""
    to_image = texture.sides[:, None] * from_canvas[:2]
    # OpenCV counts from the centres of pixels, and boxes from their edges.
    first_pixel = to_image[:, :2] @ (corner + 0.5)
    to_image[:, 2] += first_pixel + texture.centre + slide * texture.sides - 0.5
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(texture.image, to_image, size, flags=flags, borderMode=cv2.BORDER_REFLECT)


def _soft_mask(polygon: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    mask = np.zeros(shape, np.uint8)
    corners = ((polygon - 0.5) * 2**_SUBPIXEL_BITS).round().astype(np.int32)
    cv2.fillPoly(mask, [corners], 1, shift=_SUBPIXEL_BITS)
    return cv2.GaussianBlur(mask.astype(np.float32), (3, 3), 0.7)


@dataclass
class Scene:
    """A target that moves, turns and bends among others, in front of a moving photo."""

    track: Track
    layers: list[Sprite]
    """The sprites, from back to front."""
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
        view = affine(scale, shift=-region[:2] * scale)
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
    """Make a scene whose target is a patch of `image`, pasted or followed where it stands."""
    aspect = np.exp(rng.normal(-0.15, 0.45))
    sides = log_uniform(rng, *_TARGET_SIDES) * aspect ** np.array([0.5, -0.5])
    reach = np.minimum(rng.uniform(0.5, 3) * sides.mean(), 0.35 * np.array(FRAME_SIZE))
    path = np.array(FRAME_SIZE) / 2 + reach * random_paths(rng, 2, pace=rng.uniform(0.1, 0.4))
    texture = Texture.choose(image, sides, rng)
    if is_in_place := rng.random() < _IN_PLACE_SHARE:
        pose = moving_pose(path, sides, rng, agility=0.5)
        target = cut_out([texture], pose, rng, is_rigid=True)
        behind, front = [Sprite([texture], pose)], []
    else:
        others = [
            Texture.choose(image if rng.random() < 0.7 else other_image(), sides, rng)
            for _ in range(rng.choice([0, 0, 1, 2, 3]))
        ]
        target = cut_out([texture, *others], moving_pose(path, sides, rng), rng)
        behind, front = [_backdrop(image if rng.random() < 0.3 else other_image(), rng)], [target]

    for _ in range(rng.integers(_MAX_DISTRACTORS + 1)):
        # Distractors, some of them look-alikes, keep a pasted edge from identifying the target.
        if rng.random() < 0.4:
            textures = [patch.nearby(rng) for patch in target.textures]
        else:
            textures = [Texture.choose(image if rng.random() < 0.5 else other_image(), sides, rng)]
        heading = rng.uniform(0, 2 * np.pi)
        offset = rng.uniform(0.9, 2) * np.array([np.cos(heading), np.sin(heading)])
        route = path + sides * (offset + 0.8 * random_paths(rng, 2, pace=0.15))
        pose = moving_pose(route, sides * log_uniform(rng, 0.6, 1.3, 2), rng)
        (front if rng.random() < 0.3 else behind).append(cut_out(textures, pose, rng))

    track = Track(name, name, FRAME_SIZE, target.boxes(), np.zeros(FRAME_COUNT, bool))
    return Scene(track, behind + front, None if is_in_place else target)


def _backdrop(image: np.ndarray, rng: np.random.Generator) -> Sprite:
    size = np.array(crops.size_of(image), float)
    path = np.array(FRAME_SIZE) * (0.5 + rng.uniform(0, 0.3) * random_paths(rng, 2, pace=0.1))
    sides = size * (FRAME_SIZE / size).max() * log_uniform(rng, 0.7, 2)
    texture = Texture(image, size * rng.uniform(0.25, 0.75, 2), size)
    return Sprite([texture], moving_pose(path, sides, rng, agility=0.1))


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


class PhotoClips:
    """A collection of unlabelled photos, as an endless supply of clips."""

    unit = "photo"

    def __init__(self, photos: Photos) -> None:
        self._photos, self.fingerprint = photos, photos.fingerprint
        self.names, self.sizes, self.hashes = photos.names, photos.sizes, photos.hashes
        self._pixels = functools.lru_cache(_CACHED_IMAGES)(self._decode)

    def __reduce__(self) -> tuple:
        # The cache cannot be pickled, so a spawned loader worker starts with an empty one.
        return PhotoClips, (self._photos,)

    def __len__(self) -> int:
        return len(self._photos)

    def clip(self, index: int, rng: np.random.Generator) -> Scene:
        """Make a new scene, whose target comes from this photo."""
        partners = rng.integers(len(self), size=2)
        name, image = self._photos.names[index], self._pixels(index)
        return make_scene(name, image, lambda: self._pixels(int(rng.choice(partners))), rng)

    def select(self, indices: Sequence[int]) -> "PhotoClips":
        return PhotoClips(self._photos.select(indices))

    def hold_out(
        self, share: float = 0.1, *, group_by: str | None = None
    ) -> tuple["PhotoClips", "PhotoClips"]:
        """Split into (training, validation), whatever the seed."""
        training, validation = self._photos.hold_out(share, group_by=group_by)
        return PhotoClips(training), PhotoClips(validation)

    def _decode(self, index: int) -> np.ndarray:
        image = Image.fromarray(to_rgb(self._photos[index].open(_LONGEST_SIDE // 2)))
        image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        return np.array(image)

"""A collection of unlabelled photos, as an endless supply of clips."""

import functools

import numpy as np
from PIL import Image

from recipes.tracking.data.scenes import Scene, make_scene
from toolkit.data import Photos, to_rgb

_LONGEST_SIDE = 512
_CACHED_IMAGES = 256
"""Each process keeps this many decoded images, at up to 0.8 MB each."""


class PhotoClips:
    def __init__(self, photos: Photos) -> None:
        self._photos, self.fingerprint = photos, photos.fingerprint
        self._pixels = functools.lru_cache(_CACHED_IMAGES)(self._decode)

    def __reduce__(self) -> tuple:
        # The cache cannot be pickled, so a spawned loader worker starts with an empty one.
        return PhotoClips, (self._photos,)

    def __len__(self) -> int:
        return len(self._photos)

    def clip(self, index: int, rng: np.random.Generator) -> Scene:
        """A new scene, whose target comes from this photo."""
        partners = rng.integers(len(self), size=2)
        name, image = self._photos.names[index], self._pixels(index)
        return make_scene(name, image, lambda: self._pixels(int(rng.choice(partners))), rng)

    validation_clip = clip

    def hold_out(self) -> tuple["PhotoClips", "PhotoClips"]:
        """A stable split into (training, validation)."""
        training, validation = self._photos.hold_out(share=0.1)
        return PhotoClips(training), PhotoClips(validation)

    def _decode(self, index: int) -> np.ndarray:
        image = Image.fromarray(to_rgb(self._photos[index].open(_LONGEST_SIDE // 2)))
        image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        return np.array(image)

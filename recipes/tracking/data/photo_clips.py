"""A collection of unlabelled photos, as an endless supply of clips."""

import functools

import numpy as np
from PIL import Image

from recipes.tracking.data.scenes import Scene, make_scene
from toolkit.data import Photos, to_rgb

_LONGEST_SIDE = 512
_DECODED_PHOTOS = 256
"""Each process keeps this many, at up to 0.8 MB each."""


class PhotoClips:
    def __init__(self, photos: Photos) -> None:
        self._photos, self.fingerprint = photos, photos.fingerprint
        self._pixels = functools.lru_cache(_DECODED_PHOTOS)(self._decode)

    def __reduce__(self) -> tuple:
        return PhotoClips, (self._photos,)

    def __len__(self) -> int:
        return len(self._photos)

    def clip(self, index: int, rng: np.random.Generator) -> Scene:
        """A new scene, whose target comes from this photo."""
        partners = rng.integers(len(self), size=2)
        name = self._photos.names[index]
        return make_scene(
            name, self._pixels(index), lambda: self._pixels(int(rng.choice(partners))), rng
        )

    validation_clip = clip

    def hold_out(self) -> tuple["PhotoClips", "PhotoClips"]:
        training, validation = self._photos.hold_out(share=0.1)
        return PhotoClips(training), PhotoClips(validation)

    def _decode(self, index: int) -> np.ndarray:
        photo = Image.fromarray(to_rgb(self._photos[index].open(_LONGEST_SIDE // 2)))
        photo.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        return np.array(photo)

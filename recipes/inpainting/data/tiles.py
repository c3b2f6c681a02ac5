"""One large photo as a data set: overlapping squares of it, with a strip held out."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field

import datasets
import numpy as np
from PIL import Image

from toolkit import SkipSample, UserError, files, require
from toolkit.data import Photo, Photos, hash_bytes, rng_for

_TRAINING_TILES, _VALIDATION_TILES, _TEST_TILES = 512, 48, 96
_SMALLEST, _LARGEST = 32, 512
_STRIP_HEIGHT = 1.25  # In tiles.


@dataclass(frozen=True)
class Tiles(Photos):
    """Squares of `image`, cut as they are asked for. The table has the `box` of each."""

    image: Image.Image = field(kw_only=True)
    origin: int = field(kw_only=True)
    """The hash of the photo, which training tiles go by. It is 0 for tiles that are held out."""

    def hashes(self, indices: Sequence[int]) -> np.ndarray:
        return np.full(len(indices), self.origin, np.uint64)

    def __getitem__(self, index: int) -> Photo:
        content = io.BytesIO()
        self.image.crop(self.table[index]["box"]).save(content, "BMP")
        return Photo(self.names[index], content.getvalue(), self.fingerprint)


def split_into_tiles(photo: Photo, side: int) -> tuple[Tiles, Tiles, Tiles]:
    """Cut a photo into training, validation and test tiles. The three sets share no pixel.

    A strip along the bottom is held out: its left half for validation, its right half for tests.

    Args:
        photo: The photo to cut up.
        side: A tile's side in the photo's pixels. With 0, a quarter of the photo's shorter side.
    """
    try:
        image = Image.fromarray(photo.rgb())
    except SkipSample as reason:
        raise UserError(str(reason)) from None
    shorter = min(image.size)
    require(
        shorter >= 4 * _SMALLEST,
        f"{photo.name} is the only photo, so it is cut into tiles, which takes at least "
        f"{4 * _SMALLEST} pixels each way; it has {image.width}×{image.height}",
    )
    side = side or shorter // 4
    require(
        _SMALLEST <= side <= shorter // 3,
        f"tile must be from {_SMALLEST} to {shorter // 3}, a third of {photo.name}'s shorter side",
    )
    content = photo.content()
    origin, tile = hash_bytes(content), side
    if side > _LARGEST:  # Shrink the photo once, rather than each tile at each use.
        size = (image.width * _LARGEST // side, image.height * _LARGEST // side)
        image, side = image.resize(size, Image.Resampling.BOX), _LARGEST

    def tiles(split: str, count: int, left: int, top: int, right: int, bottom: int) -> Tiles:
        last = (right - side, bottom - side)
        corners = rng_for(0, "tiles", split).integers((left, top), last, (count, 2), endpoint=True)
        boxes = [[x, y, x + side, y + side] for x, y in corners.tolist()]
        names = [f"{split} tile {number}" for number in range(count)]
        table = datasets.Dataset.from_dict({"box": boxes})
        fingerprint, sizes = files.digest([origin, tile, split]), np.full(count, len(content))
        known_as = origin if split == "training" else 0
        return Tiles(table, names, fingerprint, sizes, image=image, origin=known_as)

    width, height = image.size
    strip, middle = height - int(_STRIP_HEIGHT * side), width // 2
    return (
        tiles("training", _TRAINING_TILES, 0, 0, width, strip),
        tiles("validation", _VALIDATION_TILES, 0, strip, middle, height),
        tiles("test", _TEST_TILES, middle, strip, width, height),
    )


def brick_wall() -> Photo:
    """Return scikit-image's `brick` (CC0), with its dull greys stretched over the whole range."""
    from skimage import data, exposure

    content = io.BytesIO()
    Image.fromarray(exposure.rescale_intensity(data.brick(), (70, 200))).save(content, "BMP")
    return Photo("the built-in brick wall", content.getvalue())

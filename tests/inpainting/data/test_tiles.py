"""One photo as a data set."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from recipes.ftr import Config
from recipes.inpainting.data.splits import Data
from tests.inpainting.tiny import photo_folder, picture
from toolkit import UserError, load_config


def data_of(image, name="wall.png", **settings):
    Image.fromarray(image).save(name)
    return Data(load_config(Config, data=name, **settings))


@settings(max_examples=8, deadline=None)
@given(st.integers(128, 300), st.integers(128, 300), st.sampled_from([0, 32, 42]))
def test_the_three_splits_share_no_pixel(height, width, tile):
    data = data_of(picture(0, height, width), tile=tile)
    covered = np.zeros((3, height, width), bool)
    for pixels, tiles in zip(covered, (data.training, data.validation, data.test), strict=True):
        for left, top, right, bottom in tiles.table["box"]:
            assert min(left, top, width - right, height - bottom) >= 0
            assert right - left == bottom - top == (tile or min(height, width) // 4)
            pixels[top:bottom, left:right] = True
    assert covered.sum(0).max() == 1
    assert covered[0].mean() > 0.45


def test_a_tile_is_its_part_of_the_upright_photo():
    image, exif = picture(0, 130, 200), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(image)).save("turned.png", exif=exif)
    tiles = Data(load_config(Config, data="turned.png")).test
    left, top, right, bottom = tiles.table[5]["box"]
    assert np.array_equal(tiles[5].rgb(), image[top:bottom, left:right])


def test_with_validation_photos_it_is_cut_only_if_asked():
    image, others = picture(0, 128, 128), photo_folder("others", 2)
    assert data_of(image, val_data=others).training[0].rgb().shape == image.shape
    data = data_of(image, val_data=others, tile=40)
    assert data.training[0].rgb().shape == (40, 40, 3)
    assert data.test.names == ["000.png", "001.png"]


@pytest.mark.parametrize(
    ("height", "tile", "message"),
    [(100, 0, "wall.png is the only photo.* it has 200×100"), (150, 51, "from 32 to 50")],
)
def test_too_little_to_cut_is_refused(height, tile, message):
    with pytest.raises(UserError, match=message):
        data_of(picture(0, height, 200), tile=tile)

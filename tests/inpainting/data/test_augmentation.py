"""LaMa's distortions."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from recipes.ftr import Config
from recipes.inpainting.config import Augment, Masks
from recipes.inpainting.data.augmentation import distort_colour, distort_geometry
from recipes.inpainting.data.masks import TrainingHoles
from recipes.inpainting.data.samples import InpaintingSamples
from recipes.inpainting.structure.maps import draw_lines, lines_to_uint8
from tests.inpainting.tiny import picture, tiny_config
from toolkit import Draw, load_config
from toolkit.data import open_photos

LAMA = load_config(Config, "lama").augment


def distorted(rgb, limits, seed):
    rng = np.random.default_rng(seed)
    return distort_colour(distort_geometry(rgb, limits, rng), limits, rng)


@pytest.mark.parametrize("name", vars(LAMA))
def test_each_distortion_acts_about_half_of_the_time(name):
    rgb, limits = picture(0, 120, 160), Augment(**{name: getattr(LAMA, name)})
    results = [distorted(rgb, limits, seed) for seed in range(40)]
    assert {(result.shape, result.dtype) for result in results} == {(rgb.shape, rgb.dtype)}
    assert 10 <= sum(not np.array_equal(result, rgb) for result in results) <= 30


def test_no_distortion_draws_no_number():
    rgb, rng = picture(0), np.random.default_rng(0)
    assert distort_colour(distort_geometry(rgb, Augment(), rng), Augment(), rng) is rgb
    assert rng.random() == np.random.default_rng(0).random()


def test_a_grey_photo_stays_grey_and_gains_no_border():
    for seed in range(20):
        result = distorted(np.full((40, 50, 3), 128, np.uint8), replace(LAMA, clahe=0), seed)
        assert np.ptp(result) == 0


def test_samples_follow_their_draw_and_their_lines_follow_them():
    """The photo is dark but for its one line, so the two must be bright in the same places."""
    segments = np.float32([[0.25, 0.125, 0.5, 0.875, 1]])
    Path("photos").mkdir()
    Image.fromarray(lines_to_uint8(draw_lines(segments, 48, 48))).save("photos/line.png")
    photo = open_photos("photos", Path("cache"))[0]
    config = tiny_config(crop=40, augment={"rotation": 40, "perspective": 0.06, "optical": 0.05})
    samples = InpaintingSamples(config, TrainingHoles(Masks(), Path("cache")), lambda _: segments)

    def drawn(key):
        draws = (Draw(0, seed, 0, np.random.default_rng(seed)) for seed in range(8))
        return np.stack([samples(photo, draw)[key] for draw in draws])

    assert np.array_equal(drawn("image")[..., 0], drawn("lines"))
    assert len(np.unique(drawn("lines"), axis=0)) == 8

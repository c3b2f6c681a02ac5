"""Training crops from cached patches."""

from pathlib import Path

import cv2
import numpy as np
import pytest

from recipes.tracking.config import Config
from recipes.tracking.data import clips, pairs
from recipes.tracking.data.sources import open_data
from tests.tracking.footage import moving_square, write_boxes, write_clips, write_frames
from toolkit import Draw, load_config


@pytest.fixture
def samples(monkeypatch):
    monkeypatch.setattr(pairs, "augment", lambda crops, rng: crops)
    frames, boxes = moving_square(3)
    write_frames("data/clip", [cv2.resize(frame, None, fx=10, fy=10) for frame in frames])
    write_boxes("data/clip/groundtruth.txt", 10 * boxes)

    def draw(**settings):
        config = load_config(
            Config, "s_tiny", data="data", val_data=write_clips("val", "v"), **settings
        )
        transform = pairs.Pairs(open_data(config).training, config)
        return [transform(0, Draw(0, n, 0, np.random.default_rng(n))) for n in range(20)]

    return draw


def test_patches_show_what_the_frame_does(samples):
    for cached, plain in zip(samples(), samples(pairs={"cache_crops": False}), strict=True):
        assert cached["box"].tolist() == plain["box"].tolist()
        for name in ("template", "dynamic_template", "search", "dynamic_search"):
            assert np.abs(cached[name] - plain[name].astype(int)).mean() < 2


def test_a_warm_cache_gives_the_same_bits_and_opens_no_frame(samples, monkeypatch):
    settings = {"cache_dir": "cache", "pairs": {"negatives": 0, "dynamic_jitter": 0.2}}
    cold = samples(**settings)
    next(Path("cache/patches").rglob("*.jpg")).write_bytes(b"")
    np.testing.assert_equal(samples(**settings), cold)
    monkeypatch.delattr(clips, "open_image")
    np.testing.assert_equal(samples(**settings), cold)

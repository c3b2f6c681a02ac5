"""Training samples, from recordings and from photos."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recipes.tracking import boxes
from recipes.tracking.config import Config
from recipes.tracking.data import augment, pairs
from recipes.tracking.data.clips import Track
from recipes.tracking.data.scenes import FRAME_SIZE, PhotoClips, make_scene
from recipes.tracking.data.sources import open_data
from tests.tracking.footage import moving_square, write_boxes, write_clips, write_frames
from toolkit import Draw, load_config
from toolkit.data import built_in_photos

SEEDS = st.integers(0, 2**32)


@pytest.fixture
def plain_samples(monkeypatch):
    monkeypatch.setattr(pairs, "augment", lambda crops, rng: crops)

    def draw(count, **settings):
        config = load_config(Config, val_data=write_clips("val", "v", count=3), **settings)
        transform = pairs.Pairs(open_data(config).training, config)
        return [transform(0, Draw(0, n, 0, np.random.default_rng(n))) for n in range(count)]

    return draw


def test_the_box_holds_the_target_and_a_negative_shows_none(plain_samples):
    settings = {"pairs.negatives": 0.4, "model.dynamic_search": True}
    samples = plain_samples(40, data=write_clips("data", "a"), **settings)
    assert 8 < sum(not sample["present"] for sample in samples) < 24
    for sample in samples:
        assert min(sample[name][24, 24, 0] for name in ("template", "dynamic_template")) > 200
        assert sample["dynamic_search"][..., 0].max() > 200
        bright = np.argwhere(sample["search"][..., 0] > 180)[:, ::-1] + 0.5
        if sample["present"]:
            assert boxes.iou(boxes.enclosing(bright), sample["box"]) > 0.8
        else:
            assert not len(bright)


def test_collections_are_mixed_by_weight_not_by_size(plain_samples):
    frames, truth = moving_square()
    write_frames("dark/only", frames // 4)
    write_boxes("dark/only/groundtruth.txt", truth)
    extra = [{"path": "dark", "weight": 3}]
    samples = plain_samples(200, data=write_clips("bright"), extra_data=extra)
    assert np.mean([sample["template"].max() < 100 for sample in samples]) == pytest.approx(
        0.75, abs=0.08
    )


@given(st.lists(st.booleans(), max_size=30), st.integers(0, 10), SEEDS)
def test_frames_are_present_in_order_and_within_the_gap(flags, gap, seed):
    absent = np.array([*flags, False])
    track = Track("", "", (99, 99), np.tile([9.0, 9, 9, 9], (len(absent), 1)), absent)
    first, between, last = pairs.draw_frames(track, gap, np.random.default_rng(seed))
    assert first <= between <= last <= first + gap
    assert not absent[[first, between, last]].any()


@given(SEEDS)
def test_a_scenes_box_fits_its_target_in_any_crop(seed):
    rng, photo = np.random.default_rng(seed), np.full((60, 80, 3), 200, np.uint8)
    scene = make_scene("scene", photo, lambda: photo, rng)
    box = scene.track.boxes[7]
    assert len(scene.track.usable) == len(scene.track.boxes)
    targets = [layer for layer in scene.layers[1:] if (layer.boxes()[7] == box).all()]
    for target in targets:  # None, if the target is a part of the backdrop.
        scene.layers[0].textures[0].image, scene.layers[1:] = np.zeros_like(photo), [target]
        seen = boxes.visible_part(box, scene.track.size)
        if (seen == box).all():
            region = boxes.with_context(box, 0.01)
            painted = np.argwhere(scene.crop(7, region, (128, 128))[..., 0] > 40)[:, ::-1]
            assert boxes.iou(boxes.enclosing(painted), boxes.to_crop(box, region, 128)) > 0.8


def test_every_augmentation_changes_the_image_and_leaves_the_target_in_place():
    frame = moving_square(1)[0][0, :, :64].copy()
    original = frame.copy()
    for _, changes in (*augment._SHARED, *augment._SEPARATE):
        for change in changes:
            changed = change(frame, np.random.default_rng(0))
            assert (changed.shape, changed.dtype) == (frame.shape, np.uint8)
            assert not np.array_equal(changed, frame), change
            assert changed[14:24, 10:22].mean() > changed[:, 32:].mean() + 30, change
    assert np.array_equal(frame, original)


def test_a_scene_without_its_target_differs_only_inside_the_targets_box():
    photos, whole = PhotoClips(built_in_photos()), np.array([0, 0, *FRAME_SIZE], float)
    scene = next(s for n in range(9) if (s := photos.clip(n, np.random.default_rng(n))).target)
    shown, hidden = (s.crop(0, whole, FRAME_SIZE) for s in (scene, scene.without_target()))
    rows, columns = np.nonzero((shown != hidden).any(2))
    x, y, width, height = scene.track.boxes[0]
    assert x - 3 <= columns.min() < columns.max() <= x + width + 3
    assert y - 3 <= rows.min() < rows.max() <= y + height + 3

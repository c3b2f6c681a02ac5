"""Holes, lines and the samples made of them."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from recipes.ftr import Config
from recipes.inpainting.config import Masks, TsrConfig
from recipes.inpainting.data.masks import TrainingHoles, ValidationHoles, generate_hole
from recipes.inpainting.data.samples import (
    InpaintingSamples,
    TransformerSamples,
    resized_image,
)
from recipes.inpainting.networks.tensors import to_floats
from recipes.inpainting.structure import hole_encoding, lines
from recipes.inpainting.structure.maps import draw_lines
from tests.harness import Trap
from tests.inpainting.tiny import encode_hole, photo_folder, tiny_config
from toolkit import Draw, SkipSample, UserError, load_config
from toolkit.data.photos import open_photos

CACHE = Path("cache")


def draw(position=0, step=0):
    return Draw(position, position, step, np.random.default_rng(position))


@given(
    st.sampled_from(["training", "thin", "medium", "thick"]),
    st.integers(32, 600),
    st.integers(0, 999),
)
def test_generated_holes_are_repeatable_and_neither_empty_nor_full(style, side, seed):
    hole, again = (generate_hole(style, side, np.random.default_rng(seed)) for _ in range(2))
    assert hole.shape == (side, side)
    assert 0 < hole.mean() <= (0.99 if style == "training" else 0.5)
    assert np.array_equal(hole, again)


def mask_folder(name, *rows):
    Path(name).mkdir()
    for number, (start, stop) in enumerate(rows):
        hole = np.zeros((32, 32), bool)
        hole[start:stop] = True
        Image.fromarray(hole).save(f"{name}/{number}.png")
    return name


def test_mask_files_are_drawn_by_their_shares_and_united():
    sources = [mask_folder("thin", (15, 17)), mask_folder("edge", (0, 4))]
    holes = TrainingHoles(Masks(files=sources, shares=[0.5, 0.0, 0.5]), CACHE)
    heights = [holes(32, np.random.default_rng(seed))[:, 0].sum() for seed in range(60)]
    assert set(heights) == {2, 6}


def test_validation_masks_go_round_by_name():
    holes = ValidationHoles(mask_folder("masks", (0, 2), (0, 3), (0, 32)), CACHE)
    assert [holes(32, draw(index))[:, 0].sum() for index in (0, 1, 3, 4)] == [2, 3, 2, 3]
    with pytest.raises(SkipSample, match=r"2\.png is all hole"):
        holes(32, draw(2))


def test_an_all_hole_mask_gets_the_capped_distance():
    distance, direction = encode_hole(np.ones((40, 48), bool))
    assert (distance == 127).all()
    assert not direction.any()


def test_the_search_for_gpus_finds_the_depths_that_opencv_does():
    holes = [generate_hole("training", 256, np.random.default_rng(seed)) for seed in range(4)]
    known = ~torch.from_numpy(np.stack([*holes, holes[0] | True, holes[0] & False]))
    assert torch.equal(hole_encoding._depth_by_search(known), hole_encoding._depth(known))


def test_the_size_visits_every_eighth_pixel_by_step():
    config = load_config(Config, "zits_hr")
    sides = [config.size_at(step) for step in range(config.size_period + 1)]
    assert set(sides) == set(range(256, 513, 8))
    assert (sides[0], sides[500], sides[1000]) == (512, 256, 512)


def test_predicted_structure_is_phased_in():
    config = load_config(Config, "zits")
    counts = [config.predicted_count(step) for step in (0, 7999, 8000, 13999, 19999, 40000)]
    assert counts == [0, 0, 2, 16, 32, 32]


@pytest.mark.parametrize("position", range(4))
def test_lines_follow_the_photo_through_crops_and_flips(position):
    rgb = np.zeros((96, 144, 3), np.uint8)
    rgb[:, 60:] = 255
    Image.fromarray(rgb).save("step.png")
    config = tiny_config(size=64, crop=56, keep_aspect=True, mix_start=9)
    samples = InpaintingSamples(
        config, TrainingHoles(Masks(), CACHE), lines.DetectedLines(None, CACHE)
    )
    sample = samples(open_photos("step.png", CACHE)[0], draw(position))
    border = np.abs(np.diff(sample["image"][28, :, 0].astype(int))).argmax()
    assert abs(sample["lines"][28].argmax() - border) <= 1


def test_the_mask_predict_phase_shrinks_only_the_sketchs_hole():
    photo = open_photos(photo_folder("photos", 1), CACHE)[0]
    samples = TransformerSamples(
        TsrConfig(), TrainingHoles(Masks(), CACHE), lines.DetectedLines(None, CACHE), 10
    )
    before, during = ([samples(photo, draw(n, step)) for n in range(12)] for step in (9, 10))
    assert all(np.array_equal(one["unknown"], one["mask"]) for one in before)
    assert not any((one["unknown"] & ~one["mask"]).any() for one in during)
    assert 2 < sum(one["unknown"].sum() < one["mask"].sum() for one in during) < 10


def test_lines_are_cached_by_content(monkeypatch):
    first = lines.DetectedLines(None, CACHE)(open_photos(photo_folder("photos", 1), CACHE)[0])
    assert draw_lines(first, 64, 64).any()
    Path("photos/000.png").rename("moved.png")
    monkeypatch.delattr(lines, "find_segments")
    assert np.array_equal(
        lines.DetectedLines(None, CACHE)(open_photos("moved.png", CACHE)[0]), first
    )


def write_wireframe(path, protocol=3):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    content = {"lines": [list(np.float32([0.25, 0.5, 0.75, 0.5]))], "scores": [0.875]}
    Path(path).write_bytes(pickle.dumps(content, protocol))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_wireframe_pickles_are_read(protocol):
    write_wireframe("lines/000.pkl", protocol)
    photos = open_photos(photo_folder("photos", 1), CACHE)
    segments = lines.WireframeFiles("lines", photos)(photos[0])
    assert segments.tolist() == [[0.25, 0.5, 0.75, 0.5, 0.875]]


def test_same_named_photos_need_their_own_wireframes():
    for folder in ("photos/a", "photos/b"):
        photo_folder(folder, 1)
    photos = open_photos("photos", CACHE)
    write_wireframe("lines/000.pkl")
    with pytest.raises(UserError, match="would share"):
        lines.WireframeFiles("lines", photos)
    write_wireframe("lines/b/000.pkl")
    assert len(lines.WireframeFiles("lines", photos)(photos[1])) == 1


def test_a_wireframe_file_runs_nothing():
    Path("trap.pkl").write_bytes(pickle.dumps({"lines": Trap(), "scores": []}))
    with pytest.raises(SkipSample, match="not a wireframe file"):
        lines.read_wireframe(Path("trap.pkl"))
    assert not Path("sprung").exists()


def test_a_cached_image_is_read_only():
    image = resized_image(open_photos(photo_folder("photos", 1), CACHE)[0], 32)
    with pytest.raises(ValueError, match="read-only"):
        image[0] = 0


def test_maps_are_scaled_by_their_type_and_not_by_their_name():
    ones = torch.ones(1, 2, 2)
    floats = to_floats({"depth": (255 * ones).byte(), "image": ones, "lines": ones.bool()})
    assert [maps.max().item() for maps in floats.values()] == [1, 1, 1]

"""Refinement, and the windows that it works on."""

from unittest.mock import Mock

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recipes.inpainting import Inpainter, refinement
from recipes.inpainting.loading import load_model
from recipes.inpainting.model import InpaintingModel
from recipes.inpainting.windows import fill_wide_holes
from tests.inpainting.tiny import box_hole, picture, tiny_config
from toolkit.data.images import read_rgb

RGB, HOLE = picture(1, 96, 112), box_hole(96, 112)


@pytest.mark.parametrize("stage", ["", "stages/lama"])
def test_only_the_hole_changes_and_the_model_stays_as_it_was(zits_run, stage):
    inpainter, rgb, hole = Inpainter(zits_run / stage), picture(1, 75, 99), box_hole(75, 99)
    plain = np.asarray(inpainter(rgb, hole))
    refined = np.asarray(inpainter(rgb, hole, refine=True))
    assert np.array_equal(refined[~hole], rgb[~hole])
    assert not np.array_equal(refined, plain)
    with torch.inference_mode():
        assert np.array_equal(inpainter(rgb * ~hole[..., None], hole, refine=True), refined)
    assert np.array_equal(inpainter(rgb, hole), plain)


def test_the_refined_fill_follows_the_one_at_the_training_size(monkeypatch):
    shape = {"width": 8, "blocks": 1, "blend": False}
    model = InpaintingModel.build(tiny_config(lama=True, generator=shape))
    with torch.no_grad():  # Batch statistics give random weights a trained network's contrast.
        for _ in range(30):
            model.generator.generator(torch.rand(2, 3, 32, 32), torch.zeros(2, 1, 32, 32))
    model.generator.requires_grad_(False).eval()
    plain = model.fill(RGB[None], HOLE[None])[0][0]
    # A random network's own small fill is noise, which no features can approach.
    refined = []
    for level in (40, 215):
        flat = np.full((1, 1, 48, 56, 3), level, np.uint8)
        monkeypatch.setattr(InpaintingModel, "fill", Mock(return_value=flat))
        refined.append(refinement.refine(model, 48, RGB, HOLE))
    dark, bright = (filled[HOLE].mean() - plain[HOLE].mean() for filled in refined)
    assert dark < -5 and bright > 5


def test_recomputing_the_blocks_changes_nothing(zits_run, monkeypatch):
    model, _ = load_model(zits_run / "stages/lama")
    kept = refinement.refine(model, 48, RGB, HOLE)
    monkeypatch.setattr(refinement, "_RECOMPUTE_PIXELS", 0)
    assert np.array_equal(refinement.refine(model, 48, RGB, HOLE), kept)


def test_a_hole_that_erodes_to_nothing_is_still_filled(zits_run):
    model, _ = load_model(zits_run / "stages/lama")
    hole = np.zeros_like(HOLE)
    hole[40] = True
    assert np.abs(refinement.refine(model, 48, RGB, hole).astype(int) - RGB)[hole].mean() < 20


def test_a_small_photo_is_filled_plainly_and_says_so(inpaint, capsys):
    inpaint("photo.png", "mask.png", "a.png", "--refine")
    assert "nothing to refine" in capsys.readouterr().out
    inpaint("photo.png", "mask.png", "b.png")
    assert np.array_equal(read_rgb("a.png"), read_rgb("b.png"))


@given(st.integers(20, 400), st.integers(20, 400), st.integers(0, 999))
def test_windows_fill_whole_wide_holes_and_stay_within_the_limit(height, width, seed):
    rng, canvas = np.random.default_rng(seed), np.zeros((height, width), np.uint8)
    for _ in range(rng.integers(1, 6)):
        centre = rng.integers((width, height)).tolist()
        cv2.circle(canvas, centre, int(rng.choice([2, 12, 40])), 1, -1)
    canvas[0, 0] = 0
    hole, rgb = canvas > 0, np.full((height, width, 3), 200, np.uint8)

    def fill(window, window_hole):
        assert window_hole.size <= 20_000
        assert not window[window_hole].any()
        return np.full_like(window, 200)

    filled, remaining = fill_wide_holes(fill, rgb, hole, 64, 6, 20_000)
    assert np.array_equal(filled[..., 0] != 200, remaining)
    assert not (remaining & ~hole).any()
    assert cv2.distanceTransform(remaining.view(np.uint8), cv2.DIST_C, 3).max() <= 32
    labels = cv2.connectedComponents(canvas)[1]
    assert not set(labels[remaining]) & set(labels[hole & ~remaining])

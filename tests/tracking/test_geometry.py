"""Box arithmetic, crops and decoding."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recipes.tracking import boxes, crops, decoding
from recipes.tracking.config import TrackerConfig

PLACES, SIDES = st.floats(-300, 300), st.floats(1, 300)
BOXES = st.tuples(PLACES, PLACES, SIDES, SIDES).map(np.array)


@given(BOXES, BOXES)
def test_a_box_returns_from_its_crop(box, region):
    assert boxes.to_frame(boxes.to_crop(box, region, 64), region, 64) == pytest.approx(
        box, abs=1e-6
    )


@given(BOXES, BOXES)
def test_iou_is_symmetric_and_no_more_than_the_ratio_of_areas(box, other):
    small, large = sorted([box[2:].prod(), other[2:].prod()])
    assert 0 <= boxes.iou(box, other) == boxes.iou(other, box) <= small / large + 1e-9
    assert boxes.iou(box, box) == pytest.approx(1)


@given(BOXES)
def test_any_box_can_be_placed_in_the_frame(box):
    x, y, width, height = decoding.place_in_frame(box, (120, 90), whole_pixels=False)
    assert min(x, y) >= 0 and min(width, height) >= 3
    assert x + width <= 120 + 1e-9 and y + height <= 90 + 1e-9


def test_a_box_over_the_edge_is_cut_and_keeps_its_fractions():
    placed = decoding.place_in_frame(np.array([-20, 10.25, 50, 50]), (99, 99), whole_pixels=False)
    assert placed.tolist() == [0, 10.25, 30, 50]


@given(st.floats(0.3, 6), st.floats(-5, 5))
def test_pixels_and_boxes_go_through_one_transform(margin, shift):
    frame, box = np.zeros((200, 200, 3), np.uint8), np.array([70, 90, 30, 20])
    frame[90:110, 70:100] = 255
    region = boxes.with_context(box, margin) + np.array([shift, -shift, 0, 0])
    mass = crops.crop(frame, region, (64, 64), fill=(0, 0, 0))[..., 0] / 255
    middle = [np.average(np.arange(64) + 0.5, weights=mass.sum(axis)) for axis in (0, 1)]
    assert middle == pytest.approx(boxes.centre(boxes.to_crop(box, region, 64)), abs=0.2)


def test_beyond_the_frame_lies_its_mean_colour():
    frame = np.zeros((32, 32, 3), np.uint8)
    frame[:, 16:] = (200, 100, 50)
    assert crops.crop(frame, np.array([-40.0, 0, 64, 32]), (8, 8))[4, 0].tolist() == [100, 50, 25]


def test_the_window_prefers_the_nearer_of_two_peaks_and_smoothing_keeps_its_centre():
    scores = np.zeros((16, 16))
    scores[1, 1], scores[8, 9] = 0.95, 0.9
    candidates = decoding.cell_boxes(np.full((4, 16, 16), 30.0), 16)
    last = np.array([40.0, 40.0])
    box, score = decoding.choose_box(scores, candidates, last, TrackerConfig(penalty_k=0))
    assert (boxes.centre(box).tolist(), score) == ([144, 128], 0.9)
    assert box[2:] == pytest.approx(40 + 0.4 * 0.9 * 20)
    assert decoding.choose_box(scores, candidates, last, TrackerConfig(smooth=False))[1] == 0.95

"""Losing a target, and finding it again."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from recipes.tracking import Tracker
from recipes.tracking.geometry import boxes, sweep


def scene(box=None):
    frame = np.full((240, 400, 3), 60, np.uint8)
    if box:
        frame[box[1] : box[1] + box[3], box[0] : box[0] + box[2]] = (250, 220, 40)
    return frame


HERE, THERE = (20, 30, 16, 14), (350, 200, 16, 14)
FRAMES = [*[scene(HERE)] * 2, *[scene()] * 3, *[scene(THERE)] * 10]


def follow(tracker, frames=FRAMES):
    return [tracker.init(frames[0], HERE), *map(tracker.update, frames[1:])]


def test_a_target_that_returns_elsewhere_is_found_within_ten_frames_if_asked(trained):
    sightings = follow(Tracker.load(trained, redetect=True, found_above=0.6))
    assert [item.lost for item in sightings[:5]] == [False, False, True, True, True]
    assert not sightings[-1].lost
    assert boxes.iou(np.array(sightings[-1].box), np.array(THERE)) > 0.5
    assert follow(Tracker.load(trained))[-1].lost


def test_an_unsure_find_leaves_it_lost_with_its_template(trained):
    tracker = Tracker.load(trained, redetect=True, found_above=1, update_every=1)
    follow(tracker, FRAMES[:2])
    template = tracker._targets[0].mixed_template
    assert all(tracker.update(frame).lost for frame in FRAMES[2:8])
    assert tracker._targets[0].mixed_template is template


@given(
    st.tuples(*[st.floats(0, 1)] * 4), st.tuples(*[st.integers(20, 300)] * 2), st.integers(0, 99)
)
def test_any_point_is_central_in_some_region_within_a_sweep(shares, sides, frames_lost):
    frame = (640, 480)
    corner, point = np.reshape(shares, (2, 2)) * frame
    last = np.array([*corner, *sides])
    frames = range(frames_lost, frames_lost + sweep.FRAMES_PER_SWEEP)
    places = np.concatenate([sweep.sweep_boxes(last, frame, 1.5, number) for number in frames])
    assert (np.abs(boxes.centre(places) - point) / sides).max(axis=1).min() <= 1 + 1e-9

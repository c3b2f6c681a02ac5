"""Losing a target, and finding it again."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from recipes.tracking import Tracker, boxes
from recipes.tracking.config import TrackerConfig
from recipes.tracking.redetection import EXTRA_SEARCHES, Found, Redetector, sweep_boxes


def scene(box=None):
    frame = np.full((240, 400, 3), 60, np.uint8)
    if box:
        frame[box[1] : box[1] + box[3], box[0] : box[0] + box[2]] = (250, 220, 40)
    return frame


HERE, THERE = (20, 30, 16, 14), (350, 200, 16, 14)
FRAMES = [*[scene(HERE)] * 2, *[scene()] * 3, *[scene(THERE)] * 20]


def follow(tracker, frames=FRAMES):
    return [tracker.init(frames[0], HERE), *map(tracker.update, frames[1:])]


def test_a_target_that_returns_elsewhere_is_found_within_one_sweep_if_asked(trained):
    sightings = follow(Tracker.load(trained, redetect=True, found_above=0.6))
    assert [item.lost for item in sightings[:5]] == [False, False, True, True, True]
    assert not sightings[-1].lost
    assert boxes.iou(np.array(sightings[-1].box), np.array(THERE)) > 0.5
    assert follow(Tracker.load(trained, redetect=False))[-1].lost


def test_a_lost_target_keeps_its_template(trained):
    tracker = Tracker.load(trained, redetect=True, update_every=1)
    follow(tracker, FRAMES[:2])
    template = tracker._targets[0].mixed_template
    assert all(tracker.update(frame).lost for frame in [scene()] * 6)
    assert tracker._targets[0].mixed_template is template


def revised(here_scores, there_score):
    """Where a `Redetector` puts the target in each frame, given the network's scores."""
    here, there = np.array(HERE, float), np.array(THERE, float)
    config = TrackerConfig(lost_below=0.75, found_above=0.95)
    redetector, box, places = Redetector(config, 1.5, here), here, []
    searched = []
    for score in here_scores:

        def search(around, is_local, score=score):
            searched[-1] += len(around)
            is_here = is_local and around[0][0] == here[0]
            return [Found(here, score) if is_here else Found(there, there_score)] * len(around)

        searched.append(0)
        box = redetector.revise(search([box], True)[0], search, (400, 240)).box
        places.append("h" if box[0] == here[0] else "t")
    assert max(searched) <= 1 + EXTRA_SEARCHES < 5
    return "".join(places)


def test_a_moments_doubt_starts_no_search():
    assert revised([0.1, 0.1, 0.1, 0.9, 0.1, 0.1], 1) == "hhhhhh"


def test_a_find_must_show_more_the_likelier_the_old_place_is():
    assert revised([0.0] * 6, 0.85) == "hhhhtt"
    assert revised([0.7] * 6, 0.85) == "hhhhhh"


def test_a_look_alike_is_given_up_if_the_target_soon_shows_again():
    assert revised([0.5] * 6 + [0.99] * 2, 1) == "hhhhtthh"
    assert revised([0.5] * 30 + [0.99] * 2, 1).endswith("ttt")


def test_a_full_anchor_tracks_as_the_first_template_alone(trained):
    frames = [scene((20 + 3 * n, 30, 16 + n, 14)) for n in range(6)]
    settings = {"update_every": 1, "lost_below": 0}
    anchored, alone = (
        [sighting.box for sighting in follow(Tracker.load(trained, **settings, **more), frames)]
        for more in ({"anchor": 1}, {"dynamic_update": False})
    )
    np.testing.assert_allclose(anchored, alone, atol=1e-2)


def test_momentum_keeps_up_with_a_target_that_gathers_speed(trained):
    frames = [scene((20 + 2 * n * n, 30, 16, 14)) for n in range(14)]
    last = np.array([358, 30, 16, 14])
    for momentum, keeps_up in ((1, True), (0, False)):
        box = follow(Tracker.load(trained, momentum=momentum), frames)[-1].box
        assert (boxes.iou(np.array(box), last) > 0.3) == keeps_up


def test_a_doubtful_target_changes_its_shape_and_a_gone_one_keeps_it():
    here, wide = np.array(HERE, float), np.array([20.0, 30, 30, 8])
    for confidence, sides in ((0.3, wide[2:]), (0.01, here[2:])):
        found = Redetector(TrackerConfig(), 1.5, here).revise(
            Found(wide, confidence), None, (99, 99)
        )
        assert found.box[2:].tolist() == sides.tolist()


@given(st.tuples(*[st.floats(0, 1)] * 4), st.tuples(*[st.integers(20, 300)] * 2))
def test_a_target_anywhere_lies_whole_in_some_region_of_a_sweep(shares, sides):
    frame = (640, 480)
    corner, centre = np.reshape(shares, (2, 2)) * frame
    regions = boxes.with_context(sweep_boxes(np.array([*corner, *sides]), frame, 1.5), 1.5)
    seen = boxes.intersection(regions, boxes.from_centre(centre, np.array(sides)))
    assert np.isclose(seen[:, 2:], sides).all(axis=1).any()

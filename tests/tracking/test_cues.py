"""A target's appearance and motion."""

import numpy as np
import pytest

from recipes.tracking.cues import Appearance, Motion, describe

BOX = np.array([1.5, 2.5, 3, 3])


def test_the_similarity_peaks_where_the_target_has_moved_and_follows_its_changes():
    first, later = np.random.default_rng(0).normal(size=(2, 64, 12, 12))
    appearance, moved = Appearance(first, BOX), BOX + np.array([4, 1, 0, 0])
    here, there = appearance.similarity(np.roll(first, (1, 4), (1, 2)), np.array([BOX, moved]))
    assert (here, there) == (pytest.approx(0, abs=0.15), pytest.approx(1))
    for _ in range(30):
        appearance.update(describe(later, BOX))
    assert appearance.similarity(later, BOX) > 0.95


@pytest.mark.parametrize(("signs", "expected"), [([1, 1], [6, 2]), ([1, -1], [0, 0])])
def test_a_steady_step_is_expected_again_and_a_shake_is_not(signs, expected):
    motion = Motion()
    for sign in signs * 10:
        motion.update(sign * np.array([6.0, 2.0]))
    assert motion.expected == pytest.approx(expected, abs=0.1)

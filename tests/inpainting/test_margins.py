"""Growing and feathering a hole."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from recipes.inpainting import grow_hole
from recipes.inpainting.compositing import feathered


@given(st.integers(1, 24), st.integers(1, 24), st.integers(0, 30), st.integers(0, 999))
def test_a_hole_grows_by_a_disc_and_the_feather_covers_the_same(height, width, pixels, seed):
    hole = np.random.default_rng(seed).random((width, height)).T < 0.02
    before, (rows, columns) = hole.copy(), np.indices(hole.shape)
    expected = np.zeros_like(hole)
    for row, column in np.argwhere(hole):
        expected |= (rows - row) ** 2 + (columns - column) ** 2 <= pixels**2
    assert np.array_equal(grow_hole(hole, pixels), expected)
    assert np.array_equal(feathered(hole, pixels) > 0, expected)
    assert np.array_equal(hole, before)


def test_the_feather_fades_evenly():
    assert feathered(np.arange(7)[None] < 2, 3).tolist() == [[255, 255, 192, 128, 64, 0, 0]]

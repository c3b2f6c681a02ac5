import numpy as np
import pytest

from recipes.inpainting import metrics
from tests.inpainting.tiny import box_hole


def test_the_baselines_are_scored_without_seeing_the_hole():
    hole = box_hole()
    true = np.where(hole[..., None], 151, np.full((60, 80, 3), 100)).astype(np.uint8)
    scores = metrics.baseline_scores(true, hole)
    assert scores["fill_hole_l1"] == pytest.approx(0.2)
    assert scores["fill_psnr"] == pytest.approx(-10 * np.log10(0.2**2 * hole.mean()))
    assert scores["telea_hole_l1"] == pytest.approx(0.2, abs=0.01)

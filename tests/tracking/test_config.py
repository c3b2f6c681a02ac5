"""Checks of the settings."""

import pytest
from recipes.tracking.preset_rules import with_released_preset

from recipes.tracking.config import Config, PairConfig, TrackerConfig
from toolkit import UserError, load_config


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"tracker.smoth": True}, "did you mean tracker.smooth"),
        ({"model.model_size": "XL"}, "must be S or M"),
        ({"model.search_size": 100}, "model.search_size must be a multiple of the stride"),
        ({"model.backbone": "s_tiny"}, "start from -c s_tiny"),
        ({"batch_size": 1}, "needs 2 samples"),
        ({"extra_data": [{"path": "a", "weight": 0}]}, "extra_data.0.weight must be above 0"),
    ],
)
def test_mistakes_are_named(values, message):
    with pytest.raises(UserError, match=message):
        load_config(Config, **values)


def test_small_means_what_it_did_for_a_run_of_the_first_release():
    released = with_released_preset(load_config(Config, "small", data_version=1, steps=40))
    assert (released.pairs, released.tracker) == (PairConfig(), TrackerConfig())
    assert (released.steps, released.validate_every) == (40, 1250)
    assert with_released_preset(load_config(Config, "small")).tracker.redetect

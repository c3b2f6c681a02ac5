"""Checks of the settings."""

import pytest

from recipes.tracking.config import Config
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


def test_the_presets_turn_on_redetection_and_the_crop_cache():
    assert load_config(Config, "small").tracker.redetect
    assert load_config(Config, "s_tiny").pairs.cache_crops

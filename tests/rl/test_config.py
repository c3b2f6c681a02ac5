"""The learning rate's names."""

import pytest

from recipes.rl.config import Config, Stage
from recipes.rl.stages import earlier_stages
from toolkit import load_config


@pytest.mark.parametrize("key", ["lr", "rate"])
def test_a_stage_overrides_the_runs_learning_rate(key):
    config = load_config(Config, None, lr=0.25, stages={"fast": {key: 0.5}, "same": {"steps": 1}})
    stages = [*earlier_stages(config).values(), config]
    assert [stage.schedule.lr for stage in stages] == [0.5, 0.25, 0.25]
    assert getattr(Stage(**{key: 0.5}), key) == 0.5

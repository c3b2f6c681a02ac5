import pytest

from recipes.tracker import Config, train
from tests.tracking.footage import TINY, write_clips
from toolkit import load_config


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A run that has learned to follow the square, validated on a clip that it has not seen."""
    root = tmp_path_factory.mktemp("tracker")
    data = write_clips(root / "clips", "abcdef", count=20)
    settings = {"steps": 150, "validate_every": 75, "pairs.negatives": 0.3, **TINY}
    train(load_config(Config, path=root / "run", data=data, cache_dir=root / "cache", **settings))
    return root / "run"

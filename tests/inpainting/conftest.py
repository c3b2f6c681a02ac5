import contextlib

import pytest

from recipes import ftr
from tests.inpainting.tiny import photo_folder, tiny_config


@pytest.fixture(scope="session")
def zits_run(tmp_path_factory):
    """A finished ZITS run, with its LaMa under stages/lama. Tests must not change it."""
    folder = tmp_path_factory.mktemp("trained")
    with contextlib.chdir(folder):
        data = photo_folder(folder / "photos", 8)
        ftr.train(tiny_config(path=str(folder / "run"), data=data, cache_dir=str(folder / "cache")))
    return folder / "run"

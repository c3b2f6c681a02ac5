import contextlib

import pytest
from PIL import Image

from recipes import ftr
from recipes.cli import main
from tests.inpainting.tiny import box_hole, photo_folder, picture, tiny_config


@pytest.fixture(scope="session")
def zits_run(tmp_path_factory):
    """A finished ZITS run, with its LaMa under stages/lama. Tests must not change it."""
    folder = tmp_path_factory.mktemp("trained")
    with contextlib.chdir(folder):
        data = photo_folder(folder / "photos", 8)
        ftr.train(tiny_config(path=str(folder / "run"), data=data, cache_dir=str(folder / "cache")))
    return folder / "run"


@pytest.fixture
def inpaint(zits_run):
    """`steadyloop inpaint` with that run's LaMa, beside a `photo.png` and a `mask.png`."""
    Image.fromarray(box_hole()).save("mask.png")
    Image.fromarray(picture(0)).save("photo.png")
    model = str(zits_run / "stages/lama")
    return lambda image, mask, out, *flags: main(["inpaint", model, image, mask, "-o", out, *flags])

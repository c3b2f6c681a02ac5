"""A run folder of every format version, as that version wrote it, still opens whole.

The folders are never rewritten. A new version adds one: python -m tests.formats.test_formats
"""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from recipes import ftr
from recipes.cli import main
from recipes.inpainting import Inpainter
from tests.harness import metrics, results
from tests.inpainting.tiny import box_hole, picture, tiny_config
from toolkit import launch, newest_checkpoint
from toolkit.checkpoint.storage import FORMAT_VERSION

HERE = Path(__file__).parent


def write_photos():
    """As BMP, whose sizes, and so the data's fingerprint, no library's update can change."""
    Path("photos").mkdir()
    for seed in range(4):
        Image.fromarray(picture(seed)).save(f"photos/{seed}.bmp")


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_it_is_used_listed_and_resumed(version, capsys):
    write_photos()
    shutil.copytree(HERE / f"version-{version}", "run")
    filled = np.asarray(Inpainter("run")(picture(9), box_hole()), int)
    assert np.abs(filled - np.asarray(Image.open("run/filled.png"))).max() <= 2
    main(["runs", "run"])
    assert "finished" in capsys.readouterr().out

    before = metrics("run")
    launch(ftr.train, ftr.Config, ["--path", "run", "--steps", "3"])
    assert metrics("run")[:-1] == before
    assert [result["training_steps"] for result in results("run")] == [2, 3]
    state = torch.load(newest_checkpoint("run") / "state.pt")
    for name in ("optimizer", "discriminator_optimizer"):
        assert {int(one["step"]) for one in state[name]["state"].values()} == {3}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_photos()
        narrow = {"generator.width": 1, "generator.blend": False, "discriminator.width": 1}
        ftr.train(tiny_config(path="run", data="photos", lama=True, steps=2, keep=1, **narrow))
        Inpainter("run")(picture(9), box_hole()).save("run/filled.png")
        left_out = shutil.ignore_patterns(".*", "samples", "tensorboard", "launches")
        shutil.copytree("run", HERE / f"version-{FORMAT_VERSION}", ignore=left_out)

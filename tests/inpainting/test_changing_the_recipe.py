"""The edits under "Changing the recipe" in docs/inpainting.md, made with that page's own code."""

import inspect
import re
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from recipes import ftr
from recipes.cli import main
from recipes.inpainting import Inpainter, losses, model
from recipes.inpainting.config import Losses
from recipes.inpainting.networks import discriminator, generator
from tests.harness import ROOT, final_weights, metrics, results
from tests.inpainting.tiny import box_hole, photo_folder, picture, tiny_config, tiny_file
from toolkit import UserError, launch
from toolkit.data import read_rgb

SECTION = (ROOT / "docs/inpainting.md").read_text().partition("## Changing the recipe")[2]
GENERATOR, LOSS_TERM, DISCRIMINATOR = re.findall(r"```python\n(.*?)```", SECTION, re.S)[:3]
FACTORY = ("--generator.factory", "my_generator:MyGenerator")


def edited(module, old, new):
    """The names that a module would define after this edit to its file."""
    source, names = inspect.getsource(module), {"__name__": module.__name__}
    assert source.count(old) == 1
    exec(source.replace(old, new), names)
    return names


def train(*flags):
    launch(ftr.train, ftr.Config, ["--data", "photos", *flags])


@pytest.fixture(autouse=True)
def working_folder(monkeypatch):
    photo_folder("photos", 3)
    Image.fromarray(box_hole()).save("mask.png")
    Path("my_generator.py").write_text(GENERATOR)
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("my_generator", None)


def assert_onnx_gives(expected):
    image = picture(0).transpose(2, 0, 1)[None] / np.float32(255)
    inputs = {"image": image, "mask": box_hole()[None, None].astype(np.float32)}
    (filled,) = onnxruntime.InferenceSession("model.onnx").run(None, inputs)
    assert np.abs(255 * filled[0].transpose(1, 2, 0) - expected).max() < 0.6


def test_your_own_generator_is_trained_used_and_exported():
    train("-c", tiny_file(), "--path", "run", *FACTORY)
    train("--path", "run", "--steps", "5", *FACTORY)
    assert metrics("run")[-1]["step"] == 5
    assert "generator.layers.0.weight" in final_weights("run")
    train("-c", tiny_file(), "--path", "tested", "-m", "test", "--init", "run", *FACTORY)
    assert results("tested")[0]["tasks"] == results("run")[-1]["tasks"]

    lama = "run/stages/lama"
    main(["inpaint", lama, "photos/000.png", "mask.png", "-o", "out.png", *FACTORY])
    main(["export", lama, "-o", "model", *FACTORY])
    inpainter = Inpainter.load("model", generator_factory=FACTORY[1])
    assert np.array_equal(inpainter(picture(0), box_hole()), read_rgb("out.png"))
    Path("model.onnx").write_text("an earlier export")
    main(["export", "model", "-o", "model.onnx", "--overwrite", *FACTORY])
    assert_onnx_gives(read_rgb("out.png"))


def test_no_file_can_have_a_generator_imported(capsys):
    train("-c", tiny_file(), "--lama", "--path", "run", *FACTORY)
    del sys.modules["my_generator"]
    advice = "add " + " ".join(FACTORY)
    for command in (
        partial(train, "--path", "run", "--steps", "5"),
        partial(train, "--path", "run", "-m", "test"),
        partial(train, "--path", "new", "-c", "run/config.yml"),
        partial(train, "--path", "new", "--lama", "--init", "run"),
        partial(train, "--path", "new", "-m", "test", "--init", "run"),
        partial(train, "--path", "new", "--stages.lama.weights", "run"),
        partial(main, ["inpaint", "run", "photos/000.png", "mask.png", "-o", "out.png"]),
        partial(main, ["export", "run", "-o", "model"]),
        partial(main, ["export", "run", "-o", "model.onnx"]),
    ):
        with pytest.raises(SystemExit, match="2"):
            command()
        assert advice in capsys.readouterr().err
    with pytest.raises(UserError, match=advice):
        Inpainter.load("run")
    with pytest.raises(UserError, match=advice):  # Such a resume reads the saved architecture.
        ftr.train(tiny_config(path="run", lama=True, data="photos", init="gone.pth"))
    assert "my_generator" not in sys.modules


def test_zits_refuses_a_generator_that_takes_no_guidance():
    Path("my_generator.py").write_text(GENERATOR.replace(", guidance=()", ""))
    with pytest.raises(UserError, match="take all three, or add --lama"):
        ftr.train(tiny_config(path="run", **{"generator.factory": FACTORY[1]}))
    assert not Path("run").exists()


def test_the_built_in_generator_may_be_edited_in_place(monkeypatch):
    names = edited(
        generator, "conv7x7(width, 3)", "nn.Sequential(nn.GELU(), nn.Conv2d(width, 3, 1))"
    )
    monkeypatch.setattr(model, "Generator", names["Generator"])
    train("-c", tiny_file(), "--lama", "--path", "run", "--generator.blend", "false")
    main(["export", "run", "-o", "model"])
    assert "convt4.1.weight" in Path("model/generator.safetensors").read_text("latin1")
    main(["inpaint", "model", "photos/000.png", "mask.png", "-o", "out.png"])
    assert read_rgb("out.png")[box_hole()].std() > 0
    assert np.array_equal(Inpainter.load("run")(picture(0), box_hole()), read_rgb("out.png"))


def test_a_new_loss_term_is_logged_and_trained(monkeypatch):
    ftr.train(tiny_config(path="before", lama=True, data="photos"))
    last_line = "        if self.perceptual is not None:\n"
    names = edited(losses, last_line, f"        {LOSS_TERM}{last_line}")
    monkeypatch.setattr(ftr, "GeneratorLoss", names["GeneratorLoss"])
    monkeypatch.setattr(Losses, "smoothness", 5.0, raising=False)
    ftr.train(tiny_config(path="after", lama=True, data="photos"))
    before, after = metrics("before")[0], metrics("after")[0]
    assert after.pop("train/gen_smoothness") > 0
    assert after == before
    key = "generator.convt4.weight"
    assert not torch.equal(final_weights("after")[key], final_weights("before")[key])


def test_an_edited_discriminator_trains_the_same_when_compiled(monkeypatch):
    line = "features.append(F.leaky_relu(norm(conv(features[-1])), NEGATIVE_SLOPE))\n"
    monkeypatch.setattr(
        ftr, "Discriminator", edited(discriminator, line, DISCRIMINATOR)["Discriminator"]
    )
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    settings = {"lama": True, "data": "photos", "steps": 1, "losses.r1": 1}
    ftr.train(tiny_config(path="plain", plain=True, **settings))
    ftr.train(tiny_config(path="fast", compile=True, **settings))
    assert metrics("fast") == [pytest.approx(row, rel=1e-3) for row in metrics("plain")]

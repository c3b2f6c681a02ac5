"""The original projects' checkpoints, through the real commands."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from einops import rearrange
from PIL import Image

from recipes import ftr, ssu, tsr
from recipes.cli import main
from recipes.inpainting import Inpainter
from recipes.inpainting.data.splits import Data
from recipes.inpainting.loading import open_detector, open_network
from recipes.inpainting.structure import lines
from tests import references
from tests.harness import final_weights, results
from tests.inpainting import published
from tests.inpainting.tiny import box_hole, photo_folder, picture, tiny_config
from toolkit import UserError, load_config, newest_checkpoint
from toolkit.data.images import read_rgb


def inpaint(model, *flags):
    Image.fromarray(picture(0)).save("photo.png")
    Image.fromarray(box_hole()).save("mask.png")
    main(["inpaint", model, "photo.png", "mask.png", "-o", "out/a.png", "--overwrite", *flags])
    return read_rgb("out/a.png")


@pytest.mark.reference
@pytest.mark.parametrize("name", ["lama_generator", "big_lama_generator"])
def test_a_published_generator_paints_what_the_original_does(name):
    if name == "lama_generator":
        model = published.save("gen.pth", {"generator": references.weights(f"inpainting/{name}")})
    else:
        model = published.big_lama("big-lama", blocks=18)
    data = references.tensors(f"inpainting/{name}")
    rgb, hole = (
        rearrange(data["input/image"], "1 c h w -> h w c").numpy(),
        data["input/mask"][0, 0].numpy() > 0,
    )
    expected = rearrange(data["output/prediction"], "1 c h w -> h w c").numpy() * 255
    filled = np.asarray(Inpainter(model)(rgb, hole))
    assert np.abs(filled[hole] - expected[hole]).max() < 0.55
    assert not Path("sprung").exists()


def test_the_architecture_is_read_from_the_weights():
    shape = open_network(
        published.save("fourier.pt", published.lama_weights(9)), "generator"
    ).shape()
    assert (shape.width, shape.blocks, shape.layout, shape.blend) == (64, 9, "lama", False)


def test_fine_tuning_starts_from_big_lama_and_resumes_without_it():
    changes = {"steps": 1, "batch_size": 2, "size": 40, "crop": 32, "val_size": 32, "threads": 1}
    settings = {"path": "run", "data": photo_folder("photos", 3), "losses.perceptual": 0, **changes}
    config = load_config(ftr.Config, "finetune", init=published.big_lama("big-lama"), **settings)
    ftr.train(config)
    trained = final_weights("run")
    starts = {
        "generator.conv1.weight": published.lama_weights(1)["model.1.ffc.convl2l.weight"],
        "discriminator.conv2.weight": published.weights("big_lama_discriminator")[
            "model1.0.weight"
        ],
    }
    for key, start in starts.items():
        assert 0 < (trained[key] - start).abs().max() < 1e-5
    assert yaml.safe_load(Path("run/config.yml").read_text())["generator"]["layout"] == "lama"

    shutil.rmtree("big-lama")
    config.steps = 2
    ftr.train(config)
    assert newest_checkpoint("run").name == "step-00000002"


def test_a_zits_release_finds_its_companions_and_exports_as_one_folder(capsys):
    generator = published.zits_release("ckpt")
    filled = inpaint(generator)
    assert not np.array_equal(filled, picture(0))
    main(["export", "ckpt/zits_places2", "-o", "exported"])

    Path("ckpt/best_transformer_places2.pth").rename("tsr.pth")
    with pytest.raises(SystemExit, match="2"):
        inpaint(generator)
    assert "name its TSR weights with --tsr" in capsys.readouterr().err
    assert np.array_equal(inpaint(generator, "--tsr", "tsr.pth"), filled)
    assert np.array_equal(inpaint("exported"), filled)


@pytest.mark.slow
def test_published_weights_are_tested_and_trained_on():
    common = {"init": published.zits_release("ckpt"), "data": photo_folder("photos", 2)}
    ftr.train(tiny_config(path="tested", mode="test", **common))
    assert results("tested")[0]["checkpoint"] == common["init"]
    ftr.train(tiny_config(path="run", steps=0, **common))
    assert not Path("run/stages").exists()
    assert results("run")[0]["tasks"] == results("tested")[0]["tasks"]
    assert yaml.safe_load(Path("run/config.yml").read_text())["structure"]["sigma"] == 3


@pytest.mark.parametrize(
    ("recipe", "name", "role"), [(tsr, "tsr", "transformer"), (ssu, "ssu", "upsampler")]
)
def test_structure_networks_start_from_bare_state_dicts(recipe, name, role):
    init = published.save("weights.pt", published.weights(name))
    recipe.train(
        load_config(recipe.Config, path="run", init=init, steps=0, data=photo_folder("photos", 2))
    )
    for key, tensor in final_weights("run").items():
        assert torch.equal(tensor, published.weights(name)[key.removeprefix(f"{role}.")])


def test_the_wireframe_detector_is_a_source_of_lines(monkeypatch):
    # A quarter of the side, and every line kept: synthetic weights are sure of none.
    monkeypatch.setattr(lines, "INPUT_SIZE", 128)
    monkeypatch.setattr(lines, "_LOWEST_SCORE", 0)
    path = published.save("best_lsm_hawp.pth", {"model": published.weights("lsm_hawp")})
    config = tiny_config(data=photo_folder("photos", 2), structure={"detector": path})
    data, detector = Data(config), open_detector(path)
    source = data.training_lines(detector, torch.device("cpu"))
    assert len(list(config.cache.glob("lines/lsm-hawp-*/*/*.npy"))) == 1
    segments = source(data.training[0])
    assert len(segments) > 0
    assert np.array_equal(segments, lines.find_segments(data.training[0].rgb(), detector))


def test_a_wrong_or_partial_file_is_named():
    with pytest.raises(UserError, match="holds no generator, but: upsampler"):
        Inpainter(published.save("ssu.pth", {"model": published.weights("ssu")}))
    partial = {
        key: one for key, one in published.weights("lama_generator").items() if key != "bnt2.bias"
    }
    with pytest.raises(
        UserError, match=r"gen\.pth does not fit this Generator: it lacks bnt2\.bias"
    ):
        Inpainter(published.save("gen.pth", {"generator": partial}))

"""The launch without arguments, and the presets' augmentations."""

import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from recipes import ftr
from recipes.inpainting import Inpainter
from recipes.inpainting.config import Augment
from tests.harness import metrics, results, run_script
from tests.inpainting.tiny import photo_folder
from toolkit import launch, load_config

NARROW = {"generator.width": 4, "generator.blocks": 1, "batch_size": 2, "threads": 1}


def config_of(*flags):
    configs = []
    launch(configs.append, ftr.Config, flags)
    return configs[0]


@pytest.mark.parametrize(
    ("flags", "preset"),
    [
        ("", "demo"),
        ("--lama --seed 1", "demo"),
        ("--data photos", "tiny"),
        ("--data photos --init weights", None),
        ("-c small", "small"),
        ("-m test --init weights", None),
        ("--val_data photos", None),
    ],
)
def test_a_launch_without_a_config_takes_the_preset_that_suits_its_inputs(flags, preset):
    config = config_of(*flags.split())
    assert config.config == preset
    assert (config.built_in == "brick") == (preset == "demo")
    assert config.generator.blend == (preset == "small")


def test_a_run_that_loses_to_the_smooth_fill_says_so_and_is_not_offered(capsys, monkeypatch):
    monkeypatch.setattr("toolkit.logs.progress._SECONDS_BEFORE_FORECAST", 0)
    stages = [f"--{stage}steps=5" for stage in ("", "stages.lama.", "stages.tsr.", "stages.ssu.")]
    narrow = [f"--{key}={value}" for key, value in NARROW.items()]
    launch(ftr.train, ftr.Config, ["--data", photo_folder("photos", 3), *stages, *narrow])
    output = capsys.readouterr().out
    assert output.count("The preset tiny can learn one kind of picture") == 1
    assert "time left for all stages" in output
    assert "does not beat the smooth fill" in output
    assert "steadyloop inpaint" not in output


@pytest.mark.slow
def test_the_demo_ends_with_its_scores_and_a_command_that_works():
    stages = [f"--{stage}steps=2" for stage in ("", "stages.tsr.", "stages.ssu.")]
    flags = ["--stages.lama.steps=300", "--schedule.lr=1e-4"]  # Enough to beat the smooth fill.
    output = run_script("recipes/ftr.py", *stages, *flags).succeeded().output
    (last,), (lama,) = results("runs/ftr/demo"), results("runs/ftr/demo/stages/lama")
    assert last["data"] == "the held-out strip of the brick wall"
    assert all(task["name"].startswith("test tile") for task in last["tasks"])
    assert f"smooth fill     {last['fill_psnr']:.2f} dB" in output
    assert f"LaMa stage      {lama['psnr']:.2f} dB" in output
    assert f"ZITS            {last['psnr']:.2f} dB" in output
    assert f"true edges and lines {last['true_structure_psnr']:.2f} dB" in output
    assert "no other kind of picture" in output

    command = next(line for line in output.splitlines() if line.startswith("Fill a hole:"))
    model, image, mask = shlex.split(command)[5:8]
    changed = np.asarray(Inpainter(model)(image, mask)) != np.asarray(Image.open(image))
    assert np.array_equal(changed.any(2), np.asarray(Image.open(mask)))


def test_the_lama_presets_are_augmented():
    assert load_config(ftr.Config, "finetune").augment.rotation == 40
    settings = {"size": 32, "val_size": 32, "losses.perceptual": 0, "discriminator.width": 4}
    new = load_config(
        ftr.Config, "lama", data=photo_folder("photos", 3), steps=2, **settings, **NARROW
    )
    ftr.train(replace(new, augment=Augment(), path="plain"))
    ftr.train(replace(new, path="new"))
    assert metrics("new")[-1]["train/gen_l1"] != metrics("plain")[-1]["train/gen_l1"]
    assert "rotation: 40" in Path("new/config.yml").read_text()

"""The speed test's command line, on every recipe."""

import json
from pathlib import Path

import pytest
import torch
from PIL import Image

from recipes.speed_test import parse_sweeps, speed_test
from recipes.volumes import Config
from recipes.volumes.loading import build_network
from recipes.workloads import RECIPES
from tests.harness import ROOT, run_script
from toolkit import UserError, load_config
from toolkit.speed.meters import count_macs

SMALL = {
    "ftr": "--size 32 --val_size 32 --transformer.size 32",
    "tsr": "--transformer.size 32",
    "ssu": "--size 16",
    "tracker": "--model.search_size 48 --model.template_size 24",
    "policy": "--epochs 1 --envs 2 --rollout_steps 4",
    "segmentation": "--model.window [16,16,16]",
}


def measured(line):
    speed_test([*line.split(), "--threads=1", "--repeats=1", "--json=speed.json", "--overwrite"])
    return json.loads(Path("speed.json").read_text())


def test_every_recipe_has_a_workload():
    scripts = {path.stem for path in ROOT.glob("recipes/*.py") if "launch(" in path.read_text()}
    assert scripts == set(RECIPES)


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_is_measured_whole_and_by_part_without_data(recipe, capsys):
    (using,) = measured(f"{recipe} {SMALL[recipe]} --parts")["results"]
    (training,) = measured(f"{recipe} {SMALL[recipe]} --parts --train --batch_size 2")["results"]
    assert using["batch_size"] == 1 < training["batch_size"]
    table = capsys.readouterr().out
    for result in (using, training):
        assert 0 < sum(part["macs"] for part in result["parts"].values()) <= result["macs"] + 2
        assert all(f"- {name}" in table for name in result["parts"])
        assert f"{result['parameters']:,}" in table
    if recipe not in ("ftr", "tsr"):  # Whose inference takes several rounds of TSR.
        assert training["macs"] > 2 * using["macs"]
    assert {path.name for path in Path().iterdir()} - {"home"} == {"speed.json"}  # Its cache.


@pytest.mark.parametrize(
    ("preset", "giga"),
    [("btcv", 131.801), ("btcv_dense", 258.322), ("brats", 403.771), ("brats_dense", 798.261)],
)
def test_the_papers_models_have_their_true_macs(preset, giga):
    config = load_config(Config, preset)
    with torch.device("meta"):
        network = build_network(config).eval()
        window = torch.empty(1, config.channels, *config.model.window)
    assert count_macs(lambda: network(window)) / 1e9 == pytest.approx(giga, abs=1e-3)


@pytest.mark.parametrize(
    ("line", "precision"),
    [("tracker", "fp32"), ("tracker --precision bf16", "bf16"), ("segmentation", "bf16")],
)
def test_inference_is_timed_in_the_precision_that_users_get(line, precision, monkeypatch):
    monkeypatch.setattr("toolkit.distributed.accelerator.has_fast_bf16", lambda _: True)
    (result,) = measured(f"{line} {SMALL[line.split()[0]]}")["results"]
    assert result["precision"] == precision


def test_a_sweep_gives_one_result_for_each_setting_and_a_plot():
    saved = measured(f"segmentation {SMALL['segmentation']} --sweep model.prune_ratio=0,0.3,0.8")
    dense, mild, strong = saved["results"]
    assert dense["setting"] == {"model.prune_ratio": "0"}
    assert strong["macs"] < mild["macs"] != dense["macs"]
    assert saved["versions"]["torch"] == torch.__version__
    assert (saved["hardware"]["device"], saved["hardware"]["processes"]) == ("cpu", 1)
    assert len(Image.open("speed.png").getcolors(1 << 24)) > 10


def test_sweeps_combine_and_keep_lists_whole():
    assert parse_sweeps(["window=[8,8], [16,16]", "depth = 3"]) == [
        {"window": "[8,8]", "depth": "3"},
        {"window": "[16,16]", "depth": "3"},
    ]


def test_two_processes_share_the_batch_and_report_once():
    line = f"segmentation {SMALL['segmentation']} --train --parts --batch_size 4"
    (alone,) = measured(line)["results"]
    flags = (*line.split(), "--repeats", 2, "--json", "shared.json")
    outcome = run_script("recipes/speed_test.py", *flags, processes=2).succeeded()
    assert outcome.output.count("MACs/sample") == 1
    saved = json.loads(Path("shared.json").read_text())
    (shared,) = saved["results"]
    assert (saved["hardware"]["processes"], shared["batch_size"]) == (2, 4)
    assert shared["macs"] == alone["macs"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("segmenter", "choose from .*ftr.*tracker.*segmentation"),
        ("segmentation -c btvc", "neither a file nor a preset .*btcv"),
        ("segmentation --sweep model.ratio=1,2", "unknown setting model.ratio"),
        ("segmentation --sweep model.prune_ratio=0.5,2", "prune_ratio must be at least 0 and"),
        ("segmentation --sweep model.prune_ratio", "needs KEY=A,B,C"),
        ("segmentation --json .", "is a folder"),
        ("segmentation --json mine.json", "mine.json exists; add --overwrite"),
    ],
)
def test_a_mistake_is_named_before_anything_is_measured(line, message, capsys):
    Path("mine.json").touch()
    with pytest.raises(UserError, match=message):
        speed_test(line.split())
    assert not capsys.readouterr().out

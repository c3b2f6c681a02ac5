"""What each release wrote still opens, gives the same output and scores, and trains on.

`releases.py` wrote the folders, and they are never rewritten.
"""

import importlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from recipes.cli import main
from tests.formats.releases import FIXTURES, HERE, resume
from tests.harness import final_weights, results
from toolkit import launch, load_config, newest_checkpoint
from toolkit.checkpoint import find_model, read_state

RELEASES = ["0.1.0", "0.2.0", "0.3.0"]
# The largest difference in a value, and the share of values that may exceed it.
OUTPUT_TOLERANCES = {
    "filled": (1, 0),
    "boxes": (0.01, 0),
    "confidences": (1e-4, 0),
    "greedy_actions": (1e-4, 0),
    "sampled_actions": (1e-4, 0),
    "labels": (0, 0.001),
}


@pytest.fixture(params=[f"{release}/{name}" for release in RELEASES for name in FIXTURES])
def name(request):
    """Copies a fixture into the working folder."""
    shutil.copytree(HERE / request.param, ".", dirs_exist_ok=True)
    return Path(request.param).name


def assert_recorded_output(name, model):
    with np.load("input.npz") as given, np.load("output.npz") as recorded:
        output = FIXTURES[name].use(model, **given)
        for key, expected in recorded.items():
            largest, share = OUTPUT_TOLERANCES[key]
            assert output[key].shape == expected.shape
            is_close = np.abs(output[key].astype(float) - expected) <= largest
            assert np.mean(~is_close) <= share, key


def newest_step():
    return int(newest_checkpoint("run").name.removeprefix("step-"))


def logged():
    return [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("model", ["run", "run/checkpoints/step-*", "export"])
def test_a_model_gives_the_recorded_output(name, model):
    (folder,) = Path().glob(model)
    assert_recorded_output(name, str(folder))


def test_a_new_export_of_the_run_gives_the_recorded_output(name):
    main(["export", "run", "-o", "again"])
    assert_recorded_output(name, "again")


def test_the_run_is_listed(name, capsys):
    main(["runs", "run"])
    assert f"{newest_step()}/{newest_step()}" in capsys.readouterr().out


def recipe_of(name):
    return importlib.import_module(FIXTURES[name].module)


def test_the_run_gives_its_recorded_scores(name):
    launch(recipe_of(name).train, recipe_of(name).Config, ["--path", "run", "-m", "test"])
    recorded, again = results("run")
    scores = {
        key: value for key, value in recorded.items() if type(value) is float and key != "fps"
    }
    # Pendulum defines no success, for which these releases recorded 0.
    if name == "policy":
        assert scores.pop("success", 0) == 0
    assert scores
    assert {key: again[key] for key in scores} == pytest.approx(scores, rel=0.01, abs=1e-3)


def test_no_stored_setting_is_lost_and_the_config_works_as_a_file(name, capsys):
    kind = recipe_of(name).Config
    stored = find_model("run").config(kind)
    assert vars(load_config(kind, "run/config.yml")) == vars(stored) | {"config": "run/config.yml"}
    assert stored.schedule.lr == FIXTURES[name].settings.get("schedule.lr", stored.schedule.lr)
    resume(name, newest_step())
    warnings = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
    expected = ("has no record of the content", "the code has changed", "redetect is now true")
    assert [line for line in warnings if not any(words in line for words in expected)] == []


def test_the_run_trains_on_with_its_optimiser(name):
    def updates():
        moments = read_state(newest_checkpoint("run") / "state.pt")["optimizer"]["state"]
        return max(int(one["step"]) for one in moments.values())

    before, history, updates_before = final_weights("run"), logged(), updates()
    steps = newest_step() + 2 * FIXTURES[name].steps_per_update
    resume(name, steps)
    assert newest_step() == steps
    assert logged()[:-2] == history
    assert updates() > updates_before
    after = final_weights("run")
    assert after.keys() == before.keys()
    old, new = (
        torch.cat([one[key].flatten() for key in before if key.endswith("weight")])
        for one in (before, after)
    )
    assert 0 < (new - old).norm() < 0.2 * old.norm()


@pytest.mark.parametrize("release", RELEASES)
def test_only_a_run_without_content_fingerprints_goes_on_with_files_listed_differently(
    release, capsys
):
    shutil.copytree(HERE / release / "zits", ".", dirs_exist_ok=True)
    Image.open("data/0.png").rotate(90).save("data/4.heic")
    if release in ("0.1.0", "0.2.0"):
        resume("zits", 31)
        assert newest_step() == 31
        assert "has no record of the content" in capsys.readouterr().err
    else:
        with pytest.raises(SystemExit):
            resume("zits", 31)
        assert "trained on other data" in capsys.readouterr().err

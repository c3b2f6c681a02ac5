"""The recipe's promises."""

import json
import signal
import zipfile
from pathlib import Path

import pytest

from recipes.cli import main
from recipes.tracker import Config, train
from tests.harness import Fault, assert_same_weights, metrics, results, run_script
from tests.tracking.footage import TINY, moving_square, write_boxes, write_clips, write_frames
from toolkit import UserError, load_config
from toolkit.checkpoint import find_model

SHORT = {**TINY, "steps": 6, "batch_size": 6, "save_every": 2, "validate_every": 3, "log_every": 1}


def tracker(path, processes=1, fault=None, **settings):
    flags = [f"--{key}={value}" for key, value in {**SHORT, "path": path, **settings}.items()]
    return run_script("recipes/tracker.py", *flags, processes=processes, fault=fault)


def test_it_learns_to_follow_a_target_and_leaves_its_reports(trained):
    (result,) = results(trained)
    assert result["success_auc"] > 0.6
    best = json.loads((trained / "checkpoints/best.json").read_text())
    assert best["value"] == pytest.approx(result["success_auc"])
    (task,) = result["tasks"]
    assert {"mean_iou", "ao", "sr50", "precision", "normalised_precision", "fps"} < task.keys()
    assert len(list(trained.glob("samples/test-1-*.png"))) == 2
    with zipfile.ZipFile(trained / "submissions/test-1/trackingnet.zip") as zipped:
        assert len(zipped.read(f"{task['name']}.txt").splitlines()) == task["frames"] == 20


def test_the_checkpoint_and_its_export_hold_the_calibration(trained):
    stored = find_model(trained).config(Config).tracker
    assert stored.score_offset != 0
    main(["export", str(trained), "-o", "model"])
    assert load_config(Config, init="model", mode="test").tracker == stored


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bits():
    write_frames("photos", moving_square(4)[0])
    mix = {"data": write_clips("clips"), "extra_data": "[{path: photos}]", "photo_clips": 1}
    tracker("calm", **mix).succeeded()
    killed = tracker("stormy", **mix, fault=Fault(4, while_saving=True), cache_dir="cold")
    assert killed.codes == [-signal.SIGKILL]
    assert "resuming at step 3" in tracker("stormy", **mix, workers=1).succeeded().output
    assert_same_weights("stormy", "calm")
    assert metrics("stormy") == metrics("calm")


@pytest.mark.slow
def test_two_processes_train_and_score_as_one_does():
    # Without learning, rounding cannot grow, and both runs meet the same weights at every step.
    data = {"data": write_clips("clips"), "pairs.negatives": 0.4}
    data["val_data"] = write_clips("val", count=11)
    for count in (1, 2):
        tracker(f"on{count}", count, steps=3, **data, **{"lr": 0}).succeeded()
    for alone, shared in zip(metrics("on1"), metrics("on2"), strict=True):
        assert shared == pytest.approx(alone, rel=1e-3, abs=1e-4)
    assert [task["name"] for task in results("on2")[0]["tasks"]] == ["a", "b", "c"]


def test_other_weights_are_tested_with_their_own_network(trained, capsys):
    write_clips("clips", "ab")
    frames, boxes = moving_square(4)
    write_frames("clips/damaged", frames)
    write_boxes("clips/damaged/groundtruth.txt", boxes)
    Path("clips/damaged/00000003.jpg").write_text("lost in a copy")
    train(load_config(Config, path="test", mode="test", init=trained, val_data="clips", threads=1))
    (result,) = results("test")
    assert result["num_tasks_evaled"] == 3
    assert result["success_auc"] > 0.6
    assert "00000003.jpg is not an image" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"data": "nowhere"}, "nowhere does not exist"), ({"init": "no.pt"}, "no.pt does not exist")],
)
def test_a_mistake_leaves_no_run_folder(settings, message):
    with pytest.raises(UserError, match=message):
        train(load_config(Config, path="run", **TINY, **settings))
    assert not Path("run").exists()

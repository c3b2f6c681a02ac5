"""No content is both trained on and held out."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.harness import results
from toolkit import Evaluation, Run, RunConfig, UserError, files, split_data
from toolkit.data import hashes, hold_out_groups, open_photo_parts, parts_by_folder


def write(folder, names, first=0):
    """Photos that all have the same size."""
    for shade, name in enumerate(names, first):
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), shade).save(Path(folder, f"{name}.bmp"))
    return folder


def split(config=None, **settings):
    config = config or RunConfig(**settings)
    return split_data(config, partial(open_photo_parts, cache=config.cache), share=0.2)


def stems(splits):
    parts = (*splits.training, *splits.validation, *splits.test)
    return ["".join(Path(name).stem for name in photos.names) for photos in parts]


def launch(**settings):
    """Train for no step, or test, and return the result."""
    config = RunConfig(**{"path": "run", "steps": 0, "threads": 1, **settings})
    splits = split(config)
    with Run(config, data=splits.fingerprints) as run:
        model = torch.nn.Linear(1, 1)
        run.load_init(model=model)
        run.resume(model=model)
        splits.record_training(run)
        for _ in run.checkpoints_to_test():
            tasks = {index: {"name": name} for index, name in enumerate(splits.test[0].names)}
            splits.record_test(run, Evaluation.gather(tasks))
    result = results(config.path)[-1]
    return result["num_tasks_evaled"], result["trained_on"]


@pytest.mark.parametrize(
    ("names", "parts"),
    [
        ("train/a val/b Test/c extra/d", {"train": [0, 3], "val": [1], "test": [2]}),
        ("images/train2017/a images/val2017/b", {"train": [0], "val": [1]}),
        ("a val/b", {"train": [0], "val": [1]}),
        ("bus/a train/b", {"train": [0, 1]}),
        ("exam/a quiz/b test/c", {"train": [0, 1, 2]}),
        ("train test", {"train": [0, 1]}),
    ],
)
def test_which_folders_are_splits(names, parts):
    assert {key: list(value) for key, value in parts_by_folder(names.split()).items()} == parts


@given(st.lists(st.text("abcd_", min_size=1, max_size=3), min_size=2, unique=True))
def test_without_groups_the_choice_is_by_name_alone(names):
    assert hold_out_groups(names, None, 0.2, 5) == files.hold_out(names, 0.2, 5)


def test_split_folders_are_used_unless_a_setting_replaces_them():
    write("photos", ["train/a", "train/b", "val/c", "test/d"])
    write("other", "e", first=9)
    assert stems(split(data="photos")) == ["ab", "c", "d"]
    assert split(data="photos").test_name == "the test part of photos"
    assert stems(split(data="photos", val_data="photos/val")) == ["ab", "c", "d"]
    assert stems(split(data="photos", val_data="photos/test")) == ["ab", "d", "d"]
    assert stems(split(data="photos", test_data="other")) == ["ab", "c", "e"]


def test_copies_are_left_out_under_any_name(capsys):
    write("photos", "abcd")
    assert stems(split(data="photos", val_data=write("v", "x"), test_data=write("t", "y", 1))) == [
        "cd",
        "x",
        "y",
    ]
    assert "training, as they are in the validation data too: 1 (a.bmp)" in capsys.readouterr().err
    with pytest.raises(UserError, match="no sample is left for training"):
        split(data="photos", val_data="photos")
    with pytest.raises(UserError, match="no sample is left for validation"):
        split(data="photos", val_data="v", test_data="v")

    Path("list.txt").write_text("".join(f"photos/{name}.bmp\n" for name in "abcd" * 3))
    write("photos/copies", "abcd")
    for source in ("list.txt", "photos"):
        training, validation, _ = stems(split(data=source))
        assert sorted([*{*training}, *{*validation}]) == list("abcd")


def test_a_group_stays_on_one_side(capsys):
    write("photos", [f"{person}_{number}" for person in "abcde" for number in range(4)])
    training, validation, _ = stems(split(data="photos", group_by="^(.)_"))
    assert (training.count(validation[0]), validation.count(validation[0])) == (0, 4)
    assert "16 training, 4 validation (split by the match of ^(.)_)" in capsys.readouterr().out
    write("parts", ["train/a_0", "train/b_0", "val/a_1"])
    assert stems(split(data="parts", group_by="^."))[:2] == ["b_0", "a_1"]
    for pattern, message in [("(", "not a regular"), ("^[a-d]", "misses 4"), ("_", "one group")]:
        with pytest.raises(UserError, match=message):
            split(data="photos", group_by=pattern)


def test_a_later_test_knows_what_was_trained_on():
    write("photos", "abcde")
    assert launch(data="photos") == (1, 0)
    shutil.rmtree("photos")
    write("photos", "bcdea")
    with pytest.raises(UserError, match="the weights were trained on them"):
        launch(mode="test", data="photos")
    assert launch(mode="test", test_data="photos") == (5, 4)
    assert launch(mode="test", path="other", init="run", val_data="photos") == (5, 4)
    launch(path="tuned", init="run", data=write("more", "fg", first=9))
    assert launch(mode="test", path="tuned", val_data="photos") == (5, 4)


def test_too_many_samples_to_read_are_recorded_by_name_and_size(monkeypatch):
    monkeypatch.setattr(hashes, "_MAX_HASHED_FILES", 2)
    monkeypatch.setattr(hashes, "_SAMPLED_FILES", 1)
    launch(data=write("photos", "abcde"))
    assert launch(mode="test", test_data="photos") == (5, 4)


def test_a_test_that_names_val_data_does_not_score_the_runs_test_data():
    settings = {"data": write("photos", "abcde"), "test_data": write("test", "f", first=9)}
    launch(**settings)
    assert launch(mode="test", val_data="photos", **settings) == (5, 4)

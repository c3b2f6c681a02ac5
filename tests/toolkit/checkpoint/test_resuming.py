"""A run folder that is damaged, edited, rewound or outlived by its code."""

import shutil
from dataclasses import dataclass, field, make_dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.harness import metrics, results
from toolkit import Evaluation, Run, RunConfig, Schedule, UserError
from toolkit.checkpoint import export_folder, find_model, read_results
from toolkit.checkpoint.discovery import checkpoints_in_run, step_of
from toolkit.checkpoint.results import add_result
from toolkit.checkpoint.storage import DamagedCheckpoint, verify
from toolkit.cli import parse_config

NEWEST = Path("run/checkpoints/step-00000004")


@dataclass
class Config(RunConfig):
    steps: int = 4
    save_every: int = 1
    log_every: int = 1
    width: int = 3
    schedule: Schedule = field(default_factory=Schedule)


def train(flags="--path run", kind=Config, fail_at=None, error=UserError):
    """Returns the config, and the steps that this launch took. Step 2 validates best."""
    taken = []
    with Run(parse_config(kind, flags.split()), best="score") as run:
        clock = run.resume(model=nn.Linear(1, 1))
        while not run.finished:
            if clock.step == fail_at:
                raise error("it went wrong")
            clock.tick()
            taken.append(clock.step)
            run.log({"loss": 1.0})
            run.report("val", {"score": -abs(clock.step - 2)})
            run.save_if_due()
        for _ in run.checkpoints_to_test():
            run.record_test(Evaluation([], {"score": 1.0}))
    return run.config, taken


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new, 1))


def test_a_failure_before_the_first_checkpoint_keeps_the_logs_but_not_the_flags():
    with pytest.raises(UserError), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Run, "save_if_due", lambda run: None)
        train("--path run --width 9", fail_at=2)
    assert [row["step"] for row in metrics("run")] == [1, 2]
    assert "width: 9" in Path("run/config.yml").read_text()
    assert train()[0].width == 3


@pytest.mark.parametrize(("crash_at", "width"), [(0, 3), (1, 9)])
def test_a_crash_hands_its_flags_on_only_after_a_step(crash_at, width):
    with pytest.raises(KeyError), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Run, "save_if_due", lambda run: None)
        train("--path run --width 9", fail_at=crash_at, error=KeyError)
    assert train()[0].width == width


@pytest.mark.parametrize("place", ["", "--path run", "--path fork"])
def test_resume_applies_once_even_after_its_checkpoint_is_pruned(place):
    train("--path run --keep 0")
    command = f"-r run/checkpoints/step-00000001 --steps 6 --keep 1 {place}"
    with pytest.raises(UserError):
        train(command, fail_at=3)
    assert Path("run/checkpoints/step-00000001").exists() == ("fork" in place)
    assert train(command)[1] == [4, 5, 6]
    assert train(command)[1] == []


def test_another_resume_applies_and_so_does_one_that_was_cut_off():
    train("--path run --keep 0")
    assert train("-r run/checkpoints/step-00000003")[1] == [4]
    with Run(parse_config(Config, ["-r", "run/checkpoints/step-00000002"])):
        pass  # As if killed before it had gone back.
    assert train("-r run/checkpoints/step-00000002")[1] == [3, 4]


def test_any_changed_digit_of_a_manifest_is_noticed():
    train()
    path = NEWEST / "manifest.json"
    text = path.read_text()
    places = [place for place, letter in enumerate(text) if letter.isdigit()]
    for place in places:
        path.write_text(text[:place] + str((int(text[place]) - 1) % 10) + text[place + 1 :])
        with pytest.raises(DamagedCheckpoint):
            verify(NEWEST)
    path.write_text(text, newline="\r\n")
    assert verify(NEWEST)["step"] == 4


@pytest.mark.parametrize(
    ("damage", "warning"),
    [
        (lambda path: edit(path, "seed: 7", "seed: 1"), "was edited (seed: 7 -> 1)"),
        (lambda path: path.write_text(path.read_text().partition("seed")[0]), "is cut short"),
        (lambda path: path.write_text("seed: [7"), "is not valid YAML"),
        (Path.unlink, "No such file"),
    ],
)
def test_the_checkpoints_copy_of_the_config_is_believed(damage, warning, capsys):
    train("--path run --seed 7 --lr 0.5")
    damage(Path("run/config.yml"))
    config, taken = train("--path run --steps 5")
    assert (config.seed, config.schedule.lr, taken) == (7, 0.5, [5])
    assert capsys.readouterr().err.count(warning) == 1
    assert "seed: 7" in Path("run/config.yml").read_text()


def test_what_may_change_on_resume_may_be_edited():
    train()
    edit("run/config.yml", "\nsteps: 4", "\nsteps: 6")
    assert train()[1] == [5, 6]


@pytest.mark.parametrize("text", ["", "[]", '{"step": 4}'])
def test_damaged_records_leave_the_checkpoints_usable(text):
    train("--path run --width 9")
    for name in ("run.json", "checkpoints/best.json"):
        Path("run", name).write_text(text)
    assert find_model("run").manifest["step"] == 2
    config, taken = train("--path run --steps 5")
    assert (config.width, taken) == (9, [5])


def test_damaged_results_are_set_aside_before_training(capsys):
    train()
    Path("run/results.json").write_text('[{"score": 1.')
    with pytest.raises(UserError, match="went wrong"):
        train("--path run --steps 5", fail_at=4)
    assert "results.json is not valid JSON" in capsys.readouterr().err
    assert Path("run/results-damaged-1.json").read_text() == '[{"score": 1.'
    train()
    assert len(results("run")) == 1


@pytest.mark.parametrize("start", [None, "[]", '\ufeff[\r\n {"a": "]"}\r\n]\r\n'])
def test_results_are_appended(start):
    if start:
        Path("results.json").write_text(start)
    before = read_results(Path())
    for number in range(2):
        add_result(Path(), {"split": "test", "tasks": [number]})
    added = [{"split": "test", "tasks": [number]} for number in range(2)]
    assert read_results(Path()) == [*before, *added]


@pytest.mark.parametrize(("cut", "steps"), [(1, [1, 2, 3, 4, 5]), (9, [1, 2, 3, 5])])
def test_a_last_row_without_its_newline_is_kept_if_whole(cut, steps):
    train()
    path = Path("run/metrics.jsonl")
    path.write_text(path.read_text()[:-cut])
    train("--path run --steps 5")
    assert [row["step"] for row in metrics("run")] == steps


def test_an_edited_default_yields_to_the_saved_value_with_a_word(capsys):
    train()
    edited = make_dataclass("Edited", [("width", int, 5)], bases=(Config,))
    assert train("--path run --steps 5", edited)[0].width == 3
    assert "default of width is now 5, but this run keeps its saved 3" in capsys.readouterr().err


def test_a_removed_field_does_not_block_the_run(capsys):
    train()
    group = make_dataclass("Group", [("lr", float, 0.1)])
    smaller = make_dataclass(
        "Smaller", [("schedule", group, field(default_factory=group))], bases=(RunConfig,)
    )
    assert train("--path run --steps 5", smaller)[1] == [5]
    warnings = capsys.readouterr().err
    assert "setting width no longer exists" in warnings
    assert "setting schedule.warmup no longer exists" in warnings


def test_epochs_with_another_meaning_may_not_change():
    own = {"epochs_set_length": False}
    kind = make_dataclass("Own", [("epochs", int, 1)], bases=(Config,), namespace=own)
    assert train(kind=kind)[1] == [1, 2, 3, 4]
    with pytest.raises(UserError, match="epochs: 1 -> 2"):
        train("--path run --epochs 2", kind)


def test_a_checkpoint_that_may_not_be_read_is_not_set_aside(monkeypatch):
    train()

    def refuse(path):
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr("toolkit.checkpoint.storage._sha256", refuse)
    with pytest.raises(UserError, match=r"cannot read .*step-00000004.*Permission denied"):
        train("--path run --steps 5")
    assert step_of(checkpoints_in_run(Path("run"))[-1]) == 4


@pytest.mark.parametrize("link", ["run", "run/checkpoints", str(NEWEST)])
def test_a_dangling_link_is_named(link):
    train()
    shutil.rmtree(link)
    Path(link).symlink_to("/nowhere/scratch")
    with pytest.raises(UserError, match=f"{link} is a link to /nowhere/scratch, which does not"):
        train()


def test_a_launch_prints_a_short_plan_and_plain_progress(capsys):
    train("--path run --width 9")
    shown = capsys.readouterr()
    assert shown.out.splitlines()[:3] == [
        "train in run",
        "settings: the defaults, with width=9",
        "4 steps; all settings are in run/config.yml",
    ]
    (line,) = shown.err.splitlines()
    assert line.startswith("run: step 4/4 [")
    assert "loss" in line


def test_exported_weights_are_as_readable_as_any_file():
    export_folder(Path("out"), Config(), {"model": nn.Linear(1, 1)}, "card")
    Path("ordinary").touch()
    assert {path.stat().st_mode for path in Path("out").iterdir()} == {
        Path("ordinary").stat().st_mode
    }
    assert torch.is_tensor(find_model("out").weights("model")["bias"])


def test_a_checkpoint_that_is_pruned_while_it_is_listed_is_left_out(monkeypatch):
    pruned = NEWEST.with_name("step-00000001")
    for folder in (pruned, NEWEST):
        folder.mkdir(parents=True)
    is_dir = Path.is_dir

    def prune_once_seen(path):
        was_there = is_dir(path)
        if path == pruned:
            shutil.rmtree(path, ignore_errors=True)
        return was_there

    monkeypatch.setattr(Path, "is_dir", prune_once_seen)
    assert checkpoints_in_run(Path("run")) == [NEWEST]

"""A result belongs to the command that asked for it, and says what made it."""

import json
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.utils import make_grid

from examples import regression
from tests.harness import metrics, results
from tests.toolkit import loops
from tests.toolkit.loops import command
from toolkit import Run, RunConfig, UserError, launch, load_config, micro_batches
from toolkit.checkpoint import find_model, read_state
from toolkit.cli import parse_config
from toolkit.logs import describe_runs, provenance


def fit(flags, kind=regression.Config):
    regression.train(parse_config(kind, ["--threads", "1", *flags.split()]))


def test_the_same_init_must_mean_the_same_weights():
    fit("--path base --steps 2")
    fit("--path tuned --steps 2 --init base")
    fit("--path base --steps 40")
    Path("same.yml").write_text("steps: 2")
    with pytest.raises(UserError, match="init has other weights now"):
        fit("-c same.yml --path tuned --init base")
    with pytest.raises(UserError, match="init has other weights now"):
        fit("--path tuned --steps 2 --init base")
    fit("--path tuned --steps 3")
    assert results("tuned")[-1]["after_training"]


@dataclass
class WithThreshold(regression.Config):
    may_change = ("threshold",)
    threshold: float = 0.5


def test_a_setting_that_may_change_is_tested_again():
    for flags in ("", "--log_every 3", "--threshold 0.7", "--threshold 0.7"):
        fit(f"--path run --steps 2 {flags}", WithThreshold)
    assert [result["split"] for result in results("run")] == ["validation"] * 2


def test_a_sweeps_folder_stands_for_its_best_run():
    launch(
        regression.train, regression.Config, shlex.split("--path all --steps 30 --sweep lr=0.01,0")
    )
    assert find_model("all").folder.parents[1].name == "lr=0.01"
    with pytest.raises(UserError, match="holds several runs"):
        fit("-r all --path new")


def test_without_validation_the_newest_weights_are_used():
    fit("--path run --steps 5")
    fit("--path run --steps 15 --validate_every 0")
    assert results("run")[-1]["training_steps"] == find_model("run").manifest["step"] == 15


@pytest.mark.parametrize(("decays", "expected"), [("false", [0.1, 0.1]), ("true", [0.025, 0.0125])])
def test_a_branch_keeps_the_optimiser_and_takes_the_new_learning_rate(decays, expected):
    command(f"--path trunk --decays {decays}")
    for _ in range(2):
        command("-r trunk/checkpoints/step-00000002 --path branch --lr 0.1 --steps 4")
    assert [row["train/lr"] for row in metrics("branch")] == pytest.approx(expected)
    moments = read_state(Path("branch/checkpoints/step-00000004/state.pt"))["optimizer"]["state"]
    assert moments[0]["step"] == 4
    assert "a branch of trunk/checkpoints/step-00000002" in describe_runs(Path("branch"))
    assert len(metrics("trunk")) == 6


def test_dropped_lines_are_set_aside():
    command("--path run")
    logged = Path("run/metrics.jsonl").read_text()
    shutil.rmtree("run/checkpoints")
    command("--path run --steps 1")
    assert Path("run/metrics-set-aside.jsonl").read_text() == logged


def test_linked_runs_and_checkpoints_are_listed_and_kept():
    command("--path elsewhere/run --steps 2 --validate_every 0")
    Path("runs").mkdir()
    Path("runs/linked").symlink_to("../elsewhere/run")
    checkpoint = Path("elsewhere/run/checkpoints/step-00000002")
    checkpoint.symlink_to(checkpoint.rename("archive").absolute())
    command("--path runs/linked --steps 8 --keep 1")
    assert (checkpoint / "manifest.json").is_file()
    assert describe_runs(Path("runs")).splitlines()[-1].split() == [
        "runs/linked",
        "loop",
        "8/8",
        "finished",
    ]


def test_a_run_says_what_made_it_and_what_has_changed(monkeypatch, capsys):
    monkeypatch.setenv("SECRET", "hunter2")
    command("--path run --steps 2")
    (path,) = Path("run/launches").glob("*/launch.json")
    record = json.loads(path.read_text())
    assert record["packages"]["torch"] in torch.__version__
    assert "hunter2" not in path.read_text()
    earlier = record | {"time": "2001-01-01", "code": {"toolkit.run": "edited"}}
    path.write_text(json.dumps(earlier))
    command("--path run --steps 4")
    assert "the code has changed since the last launch: 1 (toolkit.run)" in capsys.readouterr().err
    shown = describe_runs(Path("run"))
    assert "launch 2" in shown and record["host"] in shown

    monkeypatch.setattr(provenance, "_script", lambda: Path(loops.__file__))
    repeat = provenance._repeat_command(load_config(loops.Config), Path("run"), 1)
    command(shlex.join(repeat[repeat.index("-c") :]))
    assert metrics("run-again") == metrics("run")


@pytest.mark.parametrize("name", ["data", "val_data", "test_data", "group_by"])
def test_a_data_setting_that_the_loop_never_reads_is_refused(name):
    Path("unread").mkdir()
    with pytest.raises(UserError, match=f"--{name} unread would have no effect"):
        command(f"--{name} unread")


@pytest.mark.parametrize("is_partly_split", [False, True])
def test_an_update_that_was_not_split_is_refused_before_it_is_made(is_partly_split):
    model = nn.Linear(2, 1)
    before = model.weight.clone()
    with (
        pytest.raises(UserError, match="micro_batches"),
        Run(load_config(RunConfig, accumulate=4)) as run,
    ):
        model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 1))
        run.resume(model=model, optimizer=optimizer)
        for batch in run.batches(loops.POINTS):
            for part in micro_batches(batch, run.accelerator, model) if is_partly_split else ():
                run.accelerator.backward(model(part).sum())
            run.accelerator.backward(model(batch).sum())
            optimizer.step()
    assert model.weight.equal(before)


GRID = make_grid(torch.full((2, 1, 5, 6), 0.2), padding=0)


@pytest.mark.parametrize(
    "image", [GRID, GRID.bfloat16(), GRID.permute(1, 2, 0).numpy(), GRID[:1], np.full((5, 12), 51)]
)
def test_an_image_may_have_any_usual_form(image):
    with Run(load_config(RunConfig)) as run:
        pixels = np.asarray(Image.open(run.log_image("grid", image)))
    assert pixels.shape[:2] == (5, 12) and (pixels == 51).all()


@dataclass
class WithData(loops.Config):
    data: str | None = None


def test_a_loop_without_fingerprints_has_its_data_known_by_content():
    Path("labels.csv").write_text("cat,dog")
    loops.train(load_config(WithData, path="run", data="labels.csv", steps=2))
    Path("labels.csv").rename("moved.csv")
    assert loops.train(load_config(WithData, path="run", data="moved.csv")).clock.step == 6
    Path("moved.csv").write_text("dog,cat")
    with pytest.raises(UserError, match="trained on other data"):
        loops.train(load_config(WithData, path="run", data="moved.csv"))

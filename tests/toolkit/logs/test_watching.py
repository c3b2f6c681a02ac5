"""Seeing runs: the listing, other trackers, and help."""

import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from accelerate import tracking
from torch import nn

from examples.regression import Config, train
from recipes.cli import main
from recipes.workloads import RECIPES
from tests.harness import ROOT, Fault, run_script
from toolkit import Run, UserError, load_config


def listed(capsys, *words):
    capsys.readouterr()
    main(["runs", *words])
    table = capsys.readouterr().out.partition("\n\n")[0]
    return {line.split()[0]: line.split()[1:] for line in table.splitlines()}


def test_runs_are_listed_as_running_stopped_or_finished(capsys):
    train(load_config(Config, job_name="done", steps=4))
    run_script("examples/regression.py", "-n", "killed", "--save_every", 2, fault=Fault(5))
    Path("runs/newer").mkdir()
    Path("runs/newer/run.json").write_text('{"format_version": 99}')
    Path("runs/newer/config.yml").touch()
    with Run(load_config(Config, job_name="busy", log_every=1)) as run:
        run.resume(model=nn.Linear(1, 1)).tick(3)
        run.log({"loss": 1.0})
        run.save_if_due()
        rows = listed(capsys)
    assert rows["runs/regression/busy"] == ["regression", "3/500", "running"]
    assert rows["runs/regression/killed"] == ["regression", "4/500", "stopped"]
    recipe, step, metric, _, _, best, state = rows["runs/regression/done"]
    assert (recipe, step, metric, best, state) == ("regression", "4/4", "error", "4", "finished")
    assert "format version 99" in " ".join(rows["runs/newer"])

    run_script("examples/regression.py", "-n", "done", "--steps", 9, fault=Fault(5))
    assert listed(capsys, "runs/regression/done")["runs/regression/done"][-1] == "stopped"


@pytest.fixture
def clients(monkeypatch):
    """Stand-ins for the services' packages, behind Accelerate's own tracker classes."""
    fakes = {"wandb": Mock(), "mlflow": Mock()}
    fakes["mlflow"].search_experiments.return_value = []
    fakes["mlflow"].start_run.return_value.info.run_id = "from-the-server"
    fakes["mlflow"].utils.validation.MAX_PARAM_VAL_LENGTH = 999
    fakes["mlflow"].utils.validation.MAX_PARAMS_TAGS_PER_BATCH = 999
    for name, fake in fakes.items():
        monkeypatch.setitem(sys.modules, name, fake)
        monkeypatch.setattr(tracking, f"is_{name}_available", lambda: True)
    return fakes.values()


def test_a_resumed_run_logs_to_the_same_ids(clients):
    wandb, mlflow = clients
    for path, steps in (("run", 2), ("run", 4), ("other", 2)):
        train(load_config(Config, path=path, steps=steps, log_with=["wandb", "MLflow"]))
    first, resumed, other = (call.kwargs["id"] for call in wandb.init.call_args_list)
    assert first == resumed != other
    ids = [call.kwargs["run_id"] for call in mlflow.start_run.call_args_list]
    assert ids == [None, "from-the-server", None]
    logged = [call.args[0] for call in wandb.init.return_value.log.call_args_list]
    assert [row["step"] for row in logged if "train/loss" in row] == [2, 4, 2]
    assert any("validation/error" in call.args[0] for call in mlflow.log_metrics.call_args_list)


def test_a_tracker_that_fails_does_not_stop_training(clients, capsys):
    wandb, _ = clients
    wandb.init.return_value.log.side_effect = ConnectionError("no route")
    train(load_config(Config, path="run", steps=2, log_with=["wandb"]))
    assert capsys.readouterr().err.count("wandb failed") == 1
    assert Path("run/results.json").exists()


@pytest.mark.parametrize(("name", "message"), [("aim", "pip install aim"), ("wand", "knows no")])
def test_a_tracker_that_is_missing_is_refused_at_once(name, message, monkeypatch):
    monkeypatch.setattr(tracking, "is_aim_available", lambda: False)
    with pytest.raises(UserError, match=message):
        train(load_config(Config, path="run", log_with=[name]))
    assert not Path("run").exists()


@pytest.mark.parametrize("name", [*RECIPES, "cli"])
def test_help_answers_without_torch(name):
    command = [sys.executable, "-X", "importtime", "-m", f"recipes.{name}", "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert ("runs" if name == "cli" else "--max_hours") in done.stdout
    assert " torch\n" not in done.stderr

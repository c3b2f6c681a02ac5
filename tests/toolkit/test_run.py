"""The run's promises, on real processes, with the example recipe."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from examples.regression import Config, train
from tests.harness import Fault, assert_same_weights, final_weights, metrics, results, run_script
from toolkit import Run, UserError, load_config
from toolkit.checkpoint.discovery import best_or_newest, checkpoints_in_run, step_of
from toolkit.cli import parse_config

SHORT = ("--steps", 12, "--save_every", 3, "--log_every", 1, "--validate_every", 4, "--threads", 1)


def regression(path, *flags, **options):
    return run_script("examples/regression.py", "--path", path, *SHORT, *flags, **options)


def saved_steps(run):
    return [step_of(folder) for folder in checkpoints_in_run(Path(run))]


def test_it_learns_and_leaves_a_whole_run_folder():
    train(load_config(Config, steps=200, validate_every=100, save_every=50))
    run = Path("runs/regression/demo")
    (result,) = results(run)
    assert result["error"] < 0.15
    assert result["num_tasks_evaled"] == len(result["tasks"]) == 11
    best = json.loads((run / "checkpoints/best.json").read_text())
    assert result["training_steps"] == best["step"]
    assert yaml.safe_load((run / "config.yml").read_text())["schedule_steps"] == 200
    assert [row["step"] for row in metrics(run)] == [50, 100, 150, 200]
    assert metrics(run)[-1]["epoch"] == 200 * 48 // 500
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert {"train/loss", "val/error", "validation/error"} <= set(board.Tags()["scalars"])


@pytest.mark.parametrize("processes", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_killed_runs_resume_to_the_same_bits(processes):
    # Wide enough for DDP to use several buckets, whose order decides the rounding.
    flags = ("--width", 640, "--accumulate", 2)
    regression("calm", *flags, processes=processes).succeeded()
    for fault in (Fault(5), Fault(9, while_saving=True)):
        killed = regression("stormy", *flags, processes=processes, fault=fault)
        assert killed.codes[0] == -signal.SIGKILL
    assert list(Path("stormy/checkpoints").glob(".partial-*"))
    regression("stormy", *flags, "--workers", 1, processes=processes).succeeded()

    assert_same_weights("stormy", "calm")
    assert metrics("stormy") == metrics("calm")
    assert not list(Path("stormy/checkpoints").glob(".partial-*"))
    logged = EventAccumulator("stormy/tensorboard").Reload().Scalars("train/loss")
    assert [event.step for event in logged] == list(range(1, 13))


def test_the_process_count_does_not_change_the_experiment():
    regression("one", "--accumulate", 2).succeeded()
    regression("mixed", "--accumulate", 2, processes=3, fault=Fault(7))
    resumed = regression("mixed", "--accumulate", 2, processes=2).succeeded()
    assert "processes: 3 -> 2 (no longer bit-identical" in resumed.outputs[0]
    assert "resuming" not in resumed.outputs[1]
    losses = [[row["train/loss"] for row in metrics(run)] for run in ("mixed", "one")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_to_one_process_saves_and_stops_all(number):
    fault = Fault(5, signal=number, rank=1)
    stopped = regression("run", processes=2, fault=fault).stopped()
    assert f"{number.name}: saved step 5" in stopped.output
    assert saved_steps("run")[-1] == 5
    assert not Path("run/results.json").exists()


def test_a_finished_run_trains_nothing_and_writes_only_missing_results():
    regression("run").succeeded()
    before = final_weights("run"), metrics("run"), results("run")
    run_script("examples/regression.py", "--path", "run").succeeded()
    assert results("run") == before[2]
    Path("run/results.json").unlink()
    regression("run").succeeded()
    torch.testing.assert_close(final_weights("run"), before[0], rtol=0, atol=0)
    assert (metrics("run"), results("run")) == before[1:]


def test_more_steps_keep_the_first_launchs_schedule():
    regression("extended", "--steps", 6).succeeded()
    regression("extended").succeeded()
    regression("direct", "--schedule_steps", 6).succeeded()
    assert_same_weights("extended", "direct")


def test_a_changed_experiment_is_refused_and_nothing_is_touched():
    regression("run").succeeded()
    saved = Path("run/config.yml").read_text()
    refused = regression("run", "--seed", 5, "--schedule.lr", 1)
    assert refused.codes == [2]
    assert "seed: 0 -> 5; schedule.lr: 0.003 -> 1.0" in refused.output
    assert "--init" in refused.output
    assert "Traceback" not in refused.output
    assert Path("run/config.yml").read_text() == saved


def test_changed_data_is_refused():
    config = load_config(Config, path="run")
    with Run(config, data={"data": "first"}) as run:
        run.resume(model=torch.nn.Linear(1, 1))
        run.save()
    with pytest.raises(UserError, match="content of data"), Run(config, data={"data": "second"}):
        pass


def test_a_damaged_checkpoint_is_skipped_and_kept():
    regression("calm").succeeded()
    shutil.copytree("calm", "run")
    weights = Path("run/checkpoints/step-00000012/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1] + b"?")
    resumed = regression("run").succeeded()
    assert "step-00000012 is damaged: model.safetensors" in resumed.output
    assert "resuming at step 9" in resumed.output
    assert Path("run/checkpoints/set-aside/step-00000012").is_dir()
    assert_same_weights("run", "calm")


def test_resume_names_an_older_checkpoint_or_another_runs():
    regression("calm", "--keep", 0).succeeded()
    script = "examples/regression.py"
    run_script(script, "-r", "calm/checkpoints/step-00000003", "--path", "fork").succeeded()
    assert_same_weights("fork", "calm")
    assert metrics("fork")[0]["step"] == 4
    again = run_script(script, "-r", "calm/checkpoints/step-00000006").succeeded()
    assert "resuming at step 6" in again.output
    assert_same_weights("calm", "fork")


def test_eleven_samples_score_the_same_on_any_number_of_processes():
    regression("run", "--keep", 0).succeeded()
    for count in (1, 2, 3):
        regression("run", "-m", "test", processes=count).succeeded()
    first, *others = ({**one, "after_training": None} for one in results("run"))
    assert others == [first] * 3
    assert first["num_tasks_evaled"] == 11

    run_script("examples/regression.py", "-m", "test", "-r", "run/checkpoints/*0[36]").succeeded()
    assert [result["training_steps"] for result in results("run")[4:]] == [3, 6]


def test_a_folder_in_use_is_refused():
    with Run(load_config(Config, path="run")):
        refused = regression("run")
    assert refused.codes == [2]
    assert refused.output.startswith("error: the run folder run is in use")


def test_a_batch_that_cannot_be_shared_gets_one_message():
    refused = regression("run", "--batch_size", 5, processes=2)
    assert refused.codes[0] == 2
    assert refused.output.count("batch_size 5 cannot be shared evenly by 2 processes") == 1
    assert not Path("run").exists()


def test_a_refused_start_leaves_no_config_for_the_next_one_to_inherit():
    Path("made").mkdir()
    with pytest.raises(UserError, match="bad"), Run(load_config(Config, path="made")):
        raise UserError("bad")
    assert {path.name for path in Path("made").iterdir()} <= {".lock"}


def test_a_checkpoint_tested_in_another_run_brings_its_own_settings():
    for path, width in (("narrow", 4), ("wide", 8)):
        train(load_config(Config, path=path, width=width, steps=1))
    assert parse_config(Config, ["-m", "test", "-r", "narrow", "--path", "wide"]).width == 4


def test_someone_elses_folder_is_left_alone():
    Path("mine").mkdir()
    Path("mine/config.yml").write_text("precious: true")
    with pytest.raises(UserError, match="not from a Steadyloop run"):
        train(load_config(Config, path="mine"))
    assert Path("mine/config.yml").read_text() == "precious: true"


def test_retention_keeps_the_best():
    with Run(load_config(Config, path="run", keep=2, save_every=1), best="score") as run:
        clock = run.resume(model=torch.nn.Linear(1, 1))
        for score in (1, 9, 3, 2, 4):
            clock.tick()
            run.report("val", {"score": score})
            run.save_if_due()
    assert saved_steps("run") == [2, 4, 5]
    assert best_or_newest(Path("run")).name == "step-00000002"


def test_one_process_can_train_in_two_precisions():
    for precision in ("bf16", "fp32"):
        train(load_config(Config, path=precision, steps=3, precision=precision))
    halved, full = final_weights("bf16"), final_weights("fp32")
    assert not torch.equal(halved["model.0.weight"], full["model.0.weight"])
    torch.testing.assert_close(halved["model.0.weight"], full["model.0.weight"], atol=0.02, rtol=0)


def test_a_bug_in_the_loop_keeps_its_frames():
    def misspelt():
        return {"x": 1}["y"]

    with pytest.raises(KeyError) as caught, Run(load_config(Config, path="run")):
        misspelt()
    assert caught.traceback[-1].name == "misspelt"

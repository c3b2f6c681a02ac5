"""Crashes, hangs, bad steps and a lack of memory, with nobody there to help."""

import ctypes
import json
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from tests.harness import ROOT, assert_same_weights, final_weights, in_processes, metrics
from tests.toolkit import loops
from tests.toolkit.loops import command
from toolkit import UserError, newest_checkpoint
from toolkit.checkpoint import read_state
from toolkit.distributed.launching import free_port


def script(flags, launcher="", **environment):
    words = [sys.executable, *launcher.split(), loops.__file__, *flags.split()]
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    return subprocess.run(words, env=environment, capture_output=True, text=True, timeout=600)


@pytest.mark.slow
def test_one_command_outlives_a_crash_and_stops_at_a_fault_that_repeats():
    command("--path calm")
    Path("kill-3-0").touch()
    Path("kill-5-0").write_text("each time")
    failed = script("--path run --restarts 9")
    assert (failed.returncode, failed.stderr.count("; restarting")) == (1, 2), failed.stderr
    assert "SIGKILL after step 5 of run, as it did before" in failed.stderr
    Path("kill-5-0").unlink()
    command("--path run --restarts 0")
    assert_same_weights("run", "calm")


@pytest.mark.slow
@pytest.mark.parametrize("own", [True, False])
def test_two_processes_restart_together(own):
    in_processes(2, quietly, "--path calm").succeeded()
    Path("kill-3-1").touch()
    if own:
        done = script("--path run --restarts 1 -d 2")
    else:
        profile = ROOT / "accelerate_configs/cpu_multi.yaml"
        launcher = f"-m accelerate.commands.launch --config_file {profile} --max_restarts 1"
        done = script("--path run", f"{launcher} --main_process_port {free_port()}")
    assert done.returncode == 0, done.stderr
    assert not Path("kill-3-1").exists()
    assert_same_weights("run", "calm")


@pytest.mark.slow
def test_a_stop_request_and_a_mistake_are_not_restarted():
    stopped = script("--path run --restarts 3 --max_hours 1e-6")
    assert (stopped.returncode, metrics("run")[-1]["step"]) == (75, 1), stopped.stderr
    refused = script("--path run --restarts 3 --lr 1")
    assert (refused.returncode, refused.stderr.count("error:")) == (2, 1), refused.stderr


@pytest.mark.slow
def test_more_micro_batches_are_taken_until_they_fit():
    done = script("--path run --accumulate auto --batch_size 8", FITS="5")
    assert done.returncode == 0, done.stderr
    assert "another experiment" in done.stderr
    command("--path calm --accumulate 2 --batch_size 8")
    assert_same_weights("run", "calm")
    assert "accumulate: 2" in Path("run/config.yml").read_text()


def test_restarts_are_refused_where_nothing_could_restart():
    with pytest.raises(UserError, match="need a script that calls launch"):
        command("--restarts 1")


def quietly(flags, fault=loops.fault_from_file):
    command(flags, fault=fault)


def spinning(run, _):
    if run.clock.step == 3:
        loops.spin()


def holding_the_interpreter(run, _):
    while run.clock.step == 3:
        ctypes.PyDLL(None).sleep(600)


def stopping_a_worker(run, _):
    if run.clock.step == 1:
        for child in psutil.Process().children():
            if "watchdog.py" not in " ".join(child.cmdline()):
                child.suspend()


@pytest.mark.parametrize("fault", [spinning, holding_the_interpreter, stopping_a_worker])
def test_a_hang_leaves_the_stacks_and_one_error(fault):
    flags = (
        f"--path run --steps 99 --timeout_minutes 0.05 --workers {int(fault is stopping_a_worker)}"
    )
    hung = in_processes(1, quietly, flags, fault)
    (line,) = (line for line in hung.output.splitlines() if line.startswith("error:"))
    (stacks,) = Path("run").glob("hang-*.txt")
    assert hung.codes == [-signal.SIGKILL]
    assert "made no progress" in line and str(stacks) in line
    assert "in train" in stacks.read_text()
    assert command("--path run --steps 6 --timeout_minutes 9 --workers 0").clock.step == 6


def suspending_the_job(run, _):
    if run.clock.step == 3 and run.accelerator.is_main_process:
        job = [psutil.Process(), *psutil.Process().children()]
        pids = " ".join(str(process.pid) for process in job)
        subprocess.run(f"kill -STOP {pids}; sleep 6; kill -CONT {pids}", shell=True)
        time.sleep(1)


@pytest.mark.slow
def test_time_spent_suspended_is_no_hang():
    in_processes(1, quietly, "--path run --timeout_minutes 0.07", suspending_the_job).succeeded()
    assert metrics("run")[-1]["step"] == 6


def nan_gradient_at(*steps):
    return lambda run, _: math.nan if run.clock.step + 1 in steps else None


def state_of(checkpoint):
    return final_weights(checkpoint), read_state(Path(checkpoint, "state.pt"))["optimizer"]["state"]


def test_a_bad_step_leaves_no_trace_and_is_skipped_again_after_a_resume():
    flags = "--path run --skip_bad_steps 2 --save_every 1 --validate_every 0 --keep 0"
    command(flags, fault=nan_gradient_at(1, 4))
    before, after = (state_of(f"run/checkpoints/step-0000000{step}") for step in (3, 4))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert json.loads(Path("run/skipped_steps.json").read_text()) == [1, 4]
    assert ["train/loss" in row for row in metrics("run")] == [False, True, True, False, True, True]

    expected = state_of(newest_checkpoint("run"))
    command("-r run/checkpoints/step-00000002")
    torch.testing.assert_close(state_of(newest_checkpoint("run")), expected, rtol=0, atol=0)
    with pytest.raises(UserError, match=r"step 7 is not finite.*used up"):
        command("--path run --steps 8", fault=nan_gradient_at(7))


def test_without_the_flag_the_error_names_it_and_the_sample():
    points = [*loops.POINTS[:9], torch.tensor([0, math.nan]), *loops.POINTS[10:]]
    with pytest.raises(UserError, match=r"not finite: row 9\. .*--skip_bad_steps"):
        command("--steps 9", points=points)


def test_a_profile_writes_a_trace_and_changes_nothing(capsys):
    command("--path calm")
    command("--path run --profile 2")
    assert_same_weights("run", "calm")
    (trace,) = Path("run/profile").iterdir()
    names = [event["name"] for event in json.loads(trace.read_text())["traceEvents"]]
    assert names.count("Optimizer.step#Adam.step") == 2
    printed = capsys.readouterr().out
    assert "over 2 steps" in printed and "waiting for data" in printed and "MiB" in printed

"""Profiles, shorthands and several machines, through Accelerate's own launcher."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from accelerate.commands.config.config_args import ClusterConfig, load_config_from_file

from examples.regression import Config, train
from tests.harness import ROOT, in_processes, metrics, run_script
from toolkit import Run, RunConfig, UserError, load_config, newest_checkpoint
from toolkit.checkpoint.discovery import checkpoints_in_run, step_of
from toolkit.distributed import accelerator
from toolkit.distributed.launching import check_launch, free_port, use_shorthands

PROFILES = ROOT / "accelerate_configs"
REGRESSION = ROOT / "examples/regression.py"


def start(*command):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": loopback()}
    return subprocess.Popen(
        [sys.executable, *map(str, command)],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def loopback():
    return "lo0" if sys.platform == "darwin" else "lo"


def accelerate(profile, *words):
    return start("-m", "accelerate.commands.launch", "--config_file", profile, *words)


def test_accelerate_reads_every_profile():
    read = {path.stem: load_config_from_file(str(path)) for path in PROFILES.glob("*.yaml")}
    shapes = {
        name: (one.distributed_type.value, one.use_cpu, one.num_processes, one.num_machines)
        for name, one in read.items()
    }
    assert shapes == {
        "cpu": ("NO", True, 1, 1),
        "cpu_multi": ("MULTI_GPU", False, 2, 1),
        "fsdp": ("FSDP", False, 2, 1),
        "gpu": ("NO", False, 1, 1),
        "gpu_multi": ("MULTI_GPU", False, 2, 1),
        "multi_node": ("MULTI_GPU", False, 16, 2),
    }
    assert {one.mixed_precision for one in read.values()} == {"no"}


@pytest.mark.slow
def test_the_multi_cpu_profile_of_accelerate_config_trains_on_its_processes():
    ClusterConfig("LOCAL_MACHINE", "MULTI_CPU", "no", True, False, 2).to_yaml_file("mine.yaml")
    flags = ("--steps", 3, "--log_every", 1)
    launcher = accelerate("mine.yaml", REGRESSION, "--path", "my run", *flags)
    output, _ = launcher.communicate(timeout=300)
    assert launcher.returncode == 0, output
    assert "2 workers on these devices: cpu, cpu" in output
    train(load_config(Config, path="alone", steps=3, log_every=1))
    assert metrics("my run") == [pytest.approx(row, rel=1e-2) for row in metrics("alone")]


@pytest.mark.slow
def test_two_nodes_are_killed_and_one_goes_on_with_the_same_samples():
    flags = ("--path", "run", "--steps", 10**6, "--save_every", 5, "--log_every", 1)
    shape = ("--num_processes", 2, "--main_process_port", free_port())
    nodes = [
        accelerate(PROFILES / "multi_node.yaml", *shape, "--machine_rank", rank, REGRESSION, *flags)
        for rank in (0, 1)
    ]
    try:
        while not checkpoints_in_run(Path("run")):
            assert all(node.poll() is None for node in nodes), nodes[0].communicate()[0]
            time.sleep(0.05)
        workers = [worker for node in nodes for worker in psutil.Process(node.pid).children()]
    finally:
        for node in nodes:
            node.kill()
    assert len(workers) == 2
    # The pipes close only once the workers have ended too.
    first, _ = (node.communicate(timeout=60)[0] for node in nodes)
    assert "2 workers on these devices" in first

    steps = step_of(newest_checkpoint("run")) + 5
    resumed = run_script("examples/regression.py", "--path", "run", "--steps", steps).succeeded()
    assert "processes: 2 -> 1" in resumed.output
    train(load_config(Config, path="calm", steps=steps, schedule_steps=10**6, log_every=1))
    losses, expected = ([row["train/loss"] for row in metrics(run)] for run in ("run", "calm"))
    assert losses == pytest.approx(expected, rel=1e-2)


CRASHING = """
from examples import regression
from toolkit import launch

def update(*arguments):
    if arguments[-1].process_index == 1:
        raise ZeroDivisionError("the second worker's own fault")
    return real(*arguments)

real, regression.update = regression.update, update
launch(regression.train, regression.Config)
"""


@pytest.mark.slow
def test_the_shorthand_launches_workers_and_a_crashed_one_fails_it_with_its_cause():
    Path("crashing.py").write_text(CRASHING)
    launcher = start("crashing.py", "-d", "--local_rank", 0)
    output, _ = launcher.communicate(timeout=300)
    assert launcher.returncode != 0
    assert "2 workers on these devices: cpu, cpu" in output
    assert "ZeroDivisionError: the second worker's own fault" in output


@pytest.mark.parametrize(
    ("gpu", "processes", "visible", "launched"),
    [("1", None, "5", 1), ("0, 2", None, "4,6", 2), (None, "", "4,5,6", 3), ("CPU", "4", "", 4)],
)
def test_shorthands_choose_among_the_visible_gpus(gpu, processes, visible, launched, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": "4,5,6"})
    monkeypatch.setattr(os, "execv", lambda _, words: command.extend(words))
    command = []
    use_shorthands(gpu, processes, ["--steps", "1"])
    assert os.environ["CUDA_VISIBLE_DEVICES"] == visible
    assert (f"--num_processes={launched}" in command) == (launched > 1)
    assert command[-2:] == ["--steps", "1"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-g", "cpu", "0"], "mixes the CPU with GPUs"),
        (["-g", "-1"], "ids start at 0"),
        (["--gpu", "0,3"], "names GPU 3, but there are 0"),
        (["-g", "first"], "must look like 0,1 or cpu"),
        (["-d", "0"], "takes a number of processes"),
    ],
)
def test_wrong_devices_are_refused_before_any_work(flags, message):
    refused = run_script("examples/regression.py", *flags)
    assert refused.codes == [2]
    assert message in refused.output
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("environment", "gpus", "message"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0,7"}, 1, "has only 1 of those GPUs"),
        ({"WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "3"}, 2, "3 processes .* has 2 GPUs"),
        ({"SLURM_STEP_NUM_TASKS": "4"}, 1, "4 copies that would each train alone"),
    ],
)
def test_a_launch_that_would_silently_go_wrong(environment, gpus, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(os, "environ", environment)
    with pytest.raises(UserError, match=message):
        check_launch("cuda")


def open_run_as_a_node(oddity):
    os.environ |= {"LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"}
    if os.environ["RANK"] == "1" and oddity == "gpu":
        accelerator.best_device, torch.cuda.device_count = lambda: torch.device("cuda"), lambda: 1
    if os.environ["RANK"] == "1" and oddity == "disk":
        Path("elsewhere/run").mkdir(parents=True)
        os.chdir("elsewhere")
    with pytest.raises(UserError) as caught, Run(RunConfig(path="run")):
        pass
    time.sleep(0.5)  # Rank 0 is the store's server here.
    return str(caught.value)


@pytest.mark.parametrize(
    ("oddity", "message"), [("gpu", "mix cpu and cuda"), ("disk", "that all machines share")]
)
def test_unlike_machines_are_all_told(oddity, message):
    first, second = in_processes(2, open_run_as_a_node, oddity).succeeded().values
    assert first == second
    assert message in first

"""The SLURM script, with stand-ins for SLURM's commands and the launcher."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.harness import ROOT

STAND_INS = {
    # The step sees fewer GPUs than the job.
    "srun": 'shift; echo $$ > task; SLURM_NODEID=0 CUDA_VISIBLE_DEVICES=$STEP_GPUS exec "$@"',
    "scontrol": 'if [ "$1" = show ]; then printf "first\\nsecond\\n"; else echo "$@" >> log; fi',
    # As under proctrack/cgroup, the step's task gets the signal and its children do not.
    "scancel": 'echo "$@" >> log; kill -USR1 "$(cat task)"',
    # It would die of the signal unless the script has it ignored.
    "accelerate": 'kill -USR1 $$; printf "%s\\n" "$@" > words; '
    f"[ -e quick ] || {sys.executable} worker.py; exit $STATUS",
}
WORKER = """
import pathlib, signal, sys, time

def save(*_):
    with open("log", "a") as log:
        print("saved", file=log)
    sys.exit()

signal.signal(signal.SIGUSR1, save)
pathlib.Path("training").touch()
time.sleep(50)
"""


def sbatch(nodes, status=0):
    Path("bin").mkdir()
    for name, body in STAND_INS.items():
        Path("bin", name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        Path("bin", name).chmod(0o755)
    Path("log").touch()
    Path("worker.py").write_text(WORKER)
    job = {"JOB_ID": 42, "JOB_NUM_NODES": nodes, "JOB_NODELIST": "all", "GPUS_ON_NODE": 8}
    environment = {f"SLURM_{key}": str(value) for key, value in job.items()}
    environment |= {"PATH": f"{Path('bin').absolute()}:{os.environ['PATH']}", "STATUS": str(status)}
    environment["STEP_GPUS"] = ",".join(map(str, range(nodes**2)))
    script = ROOT / "accelerate_configs/slurm.sh"
    return subprocess.Popen([script, "recipes/ftr.py", "--data", "my $photos"], env=environment)


def training_job():
    job = sbatch(nodes=2)
    while not Path("training").exists():
        assert job.poll() is None
        time.sleep(0.05)
    return job


def test_on_pre_emption_the_workers_save_and_the_job_does_not_pass_for_finished():
    job = training_job()
    os.kill(int(Path("task").read_text()), signal.SIGTERM)
    assert job.wait(60) == 143
    assert Path("log").read_text() == "saved\n"


def test_before_the_time_limit_the_workers_save_and_then_the_job_is_requeued():
    job = training_job()
    job.send_signal(signal.SIGUSR1)
    job.wait(60)
    assert Path("log").read_text().splitlines() == ["--signal=USR1 42", "saved", "requeue 42"]
    words = Path("words").read_text().splitlines()
    assert "--num_machines 2 --num_processes 8 --main_process_ip first" in " ".join(words)
    assert words[-3:] == ["recipes/ftr.py", "--data", "my $photos"]


@pytest.mark.parametrize("status", [0, 2])
def test_a_job_that_ends_by_itself_is_not_requeued(status):
    Path("quick").touch()
    assert sbatch(nodes=1, status=status).wait(60) == status
    assert "accelerate_configs/gpu.yaml" in Path("words").read_text()
    assert not Path("log").read_text()

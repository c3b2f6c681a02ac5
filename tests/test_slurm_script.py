"""The SLURM script, with stand-ins for SLURM's commands and the launcher."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.harness import ROOT

STAND_INS = {
    "srun": 'shift; SLURM_NODEID=0 exec "$@"',
    "scontrol": 'if [ "$1" = show ]; then printf "first\\nsecond\\n"; else echo "$@" >> log; fi',
    "scancel": 'echo "$@" >> log; touch asked',
    # It would die of the signal unless the script has it ignored.
    "accelerate": 'kill -USR1 $$; printf "%s\\n" "$@" > words; '
    "[ -e quick ] || { until [ -e asked ]; do sleep 0.1; done; echo saved >> log; }; exit $STATUS",
}


def sbatch(nodes, status=0):
    Path("bin").mkdir()
    for name, body in STAND_INS.items():
        Path("bin", name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        Path("bin", name).chmod(0o755)
    Path("log").touch()
    job = {"JOB_ID": 42, "JOB_NUM_NODES": nodes, "JOB_NODELIST": "all", "GPUS_ON_NODE": nodes**2}
    environment = {f"SLURM_{key}": str(value) for key, value in job.items()}
    environment |= {"PATH": f"{Path('bin').absolute()}:{os.environ['PATH']}", "STATUS": str(status)}
    script = ROOT / "accelerate_configs/slurm.sh"
    return subprocess.Popen([script, "recipes/ftr.py", "--data", "my $photos"], env=environment)


def test_before_the_time_limit_the_workers_save_and_then_the_job_is_requeued():
    job = sbatch(nodes=2)
    while not Path("words").exists():
        assert job.poll() is None
        time.sleep(0.05)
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

"""The FSDP2 profile, through the real launcher."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from tests.harness import ROOT, metrics, results
from toolkit import newest_checkpoint
from toolkit.checkpoint import find_model
from toolkit.distributed.launching import free_port

pytestmark = [pytest.mark.gpu(2), pytest.mark.slow]
FLAGS = "--schedule_steps 8 --log_every 1 --validate_every 4 --deterministic"
REGRESSION = ("examples/regression.py", "fp32")
TRANSFORMER = ("tests/toolkit/checkpoint/transformer.py", "bf16")


def launch(recipe, path, steps, sharded=True):
    launcher = [
        *("-m", "accelerate.commands.launch", "--main_process_port", str(free_port())),
        *("--config_file", ROOT / "accelerate_configs/fsdp.yaml", "--num_processes", "2"),
    ]
    script = [ROOT / recipe[0], "--precision", recipe[1], "--path", path, "--steps", str(steps)]
    command = [sys.executable, *launcher * sharded, *script, *FLAGS.split()]
    subprocess.run(command, check=True, timeout=600, env=os.environ | {"PYTHONPATH": str(ROOT)})


@pytest.mark.parametrize(("recipe", "tolerance"), [(REGRESSION, 1e-3), (TRANSFORMER, 1e-2)])
def test_a_sharded_run_resumes_exactly_and_on_one_gpu(recipe, tolerance):
    launch(recipe, "straight", 8)
    launch(recipe, "resumed", 4)
    shutil.copytree("resumed", "on-one")
    launch(recipe, "resumed", 8)
    launch(recipe, "on-one", 8, sharded=False)

    assert len(list(newest_checkpoint("straight").glob("shards/*.safetensors"))) == 2
    resumed, straight = (
        find_model(newest_checkpoint(path)).weights("model") for path in ("resumed", "straight")
    )
    torch.testing.assert_close(resumed, straight, rtol=0, atol=0)
    losses = [[row["train/loss"] for row in metrics(path)] for path in ("on-one", "straight")]
    assert losses[0] == pytest.approx(losses[1], rel=tolerance)
    if recipe == REGRESSION:
        assert results("straight")[0]["num_tasks_evaled"] == 11

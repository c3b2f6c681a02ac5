"""The pieces that work without a `Run`."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate import Accelerator

from tests.harness import Trap, assert_same_weights, in_processes, run_script
from toolkit import Clock, UserError, newest_checkpoint
from toolkit.checkpoint import read_state


def test_the_example_learns_and_resumes_to_the_same_bits():
    script = "examples/bare_accelerator.py"
    straight = run_script(script, "straight", 150).succeeded()
    run_script(script, "run", 70).succeeded()
    assert "resuming at step 70" in run_script(script, "run", 150).succeeded().output
    assert_same_weights("run", "straight")
    assert float(straight.output.split()[-1]) < 0.2


def save_states():
    accelerator = Accelerator(cpu=True)
    accelerator.prepare(torch.nn.Linear(1, 1))
    accelerator.register_for_checkpointing(Clock())
    for number in (2, 9, 10, 11, 12):
        accelerator.save_state(f"project/checkpoints/checkpoint_{number}")


def test_the_newest_complete_folder_of_save_state_is_found():
    in_processes(1, save_states).succeeded()
    folder = Path("project/checkpoints")
    assert newest_checkpoint("project") == newest_checkpoint(folder) == folder / "checkpoint_12"
    (folder / "checkpoint_12/custom_checkpoint_0.pkl").unlink()
    os.truncate(folder / "checkpoint_11/random_states_0.pkl", 100)
    assert newest_checkpoint("project") == folder / "checkpoint_10"
    assert newest_checkpoint("nowhere") is None


@pytest.mark.parametrize("value", [Trap(), np.array([Trap()]), np.array([None])])
def test_reading_state_builds_no_objects(value):
    torch.save({"value": value}, "state.pt")
    with pytest.raises(UserError, match="only running code"):
        read_state(Path("state.pt"))
    assert not Path("sprung").exists()

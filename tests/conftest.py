import os

# Tests run on the CPU, but for those marked `gpu`, whose processes get the GPUs back.
os.environ.setdefault("TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
os.environ["ACCELERATE_USE_CPU"] = "true"  # Nothing else hides a Mac's GPU.
# No test may look for a cloud's credentials.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Or a processor with AMX would choose bf16, and miss the tolerances.
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"

import subprocess
import sys
from functools import cache

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu(count=1): runs only where there are so many CUDA GPUs")


@cache
def count_gpus():
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.check_output(command))


@pytest.fixture(autouse=True)
def gpus(request, monkeypatch):
    """A test marked `gpu` does its work through `tests.harness`, in processes that see the GPUs."""
    if not (mark := request.node.get_closest_marker("gpu")):
        return
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    if os.environ["TEST_GPUS"] == "all":
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.environ["TEST_GPUS"])
    needed = mark.args[0] if mark.args else mark.kwargs.get("count", 1)
    if count_gpus() < needed:
        pytest.skip(f"needs {needed} CUDA GPU{'s' * (needed > 1)}")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    """Default run folders and caches land in the test's own folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))

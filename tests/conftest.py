import os

os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
# Or a processor with AMX would choose bf16, and miss the tolerances.
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    """Default run folders and caches land in the test's own folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))

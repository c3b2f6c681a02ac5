"""Choosing a device and its workers, on machines that are imitated."""

import multiprocessing
import os

import pytest
import torch

from toolkit import Run, RunConfig, UserError
from toolkit.distributed import best_device, processes


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)


def test_a_gpu_whose_driver_is_too_old_is_refused_unless_the_cpu_is_asked_for(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert best_device().type == "cpu"
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    with pytest.raises(UserError, match=r"driver 580 .* a CUDA 12 build"):
        Run(RunConfig())
    with Run(RunConfig(), accelerator_options={"cpu": True}) as run:
        assert run.device.type == "cpu"


def test_the_tests_stay_off_a_macs_gpu(mac):
    assert best_device().type == "cpu"


@pytest.mark.parametrize(("count", "kind"), [("1", "mps"), ("2", "cpu")])
def test_several_processes_on_a_mac_take_the_cpu(count, kind, mac, monkeypatch):
    monkeypatch.setattr(os, "environ", {"WORLD_SIZE": count})
    assert best_device().type == kind


@pytest.mark.parametrize(("method", "workers"), [("fork", 7), ("spawn", 0), ("forkserver", 0)])
def test_there_are_workers_by_default_only_with_fork(method, workers, monkeypatch):
    monkeypatch.setattr(processes, "cores_per_process", lambda: 8)
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: method)
    assert processes.default_workers(torch.device("mps")) == workers

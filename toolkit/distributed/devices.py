"""What this machine offers: its device, its bf16 support and its cores."""

import os
import socket
from collections import defaultdict

import torch

from toolkit.distributed import processes


def has_accelerator() -> bool:
    wants_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
    return not wants_cpu and (torch.cuda.is_available() or torch.backends.mps.is_available())


def best_device() -> torch.device:
    """The device for using a model outside a run."""
    if not has_accelerator():
        return torch.device("cpu")
    return torch.device("cuda" if torch.cuda.is_available() else "mps")


def has_fast_bf16(device: torch.device) -> bool:
    """Whether `device` multiplies bf16 in hardware: a GPU since Ampere, or a CPU with AMX."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return torch.cpu._is_amx_tile_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def cores_per_process() -> int:
    """The usable CPU cores, divided by this machine's processes."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max((cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1)


def default_workers(device: torch.device) -> int:
    return 0 if device.type == "cpu" else min(cores_per_process() - 1, 16)


def describe_devices(device: torch.device) -> str:
    """All the processes' devices, by machine. Every process must call it."""
    machines, name = defaultdict(list), "cpu" if device.type == "cpu" else str(device)
    for host, device_name in processes.all_gather((socket.gethostname(), name)):
        machines[host].append(device_name)
    places = [
        ", ".join(names) + f" of {host}" * (len(machines) > 1) for host, names in machines.items()
    ]
    count = processes.world_size()
    return f"{count} worker{'s' * (count > 1)} on these devices: {'; '.join(places)}"

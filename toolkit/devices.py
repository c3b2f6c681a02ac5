"""The Accelerator for a config: device, precision, threads and kernels."""

import atexit
import ctypes
import os
import platform
import socket
import warnings
from collections import defaultdict
from functools import cache

import cv2
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import (
    AutocastKwargs,
    DistributedDataParallelKwargs,
    GradientAccumulationPlugin,
)

from toolkit import launching, notebooks, processes
from toolkit.config import RunConfig
from toolkit.errors import require, warn


def _has_accelerator() -> bool:
    wants_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
    return not wants_cpu and (torch.cuda.is_available() or torch.backends.mps.is_available())


def best_device() -> torch.device:
    """The device for using a model outside a run."""
    if not _has_accelerator():
        return torch.device("cpu")
    return torch.device("cuda" if torch.cuda.is_available() else "mps")


def has_fast_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies matrices in it: a GPU since Ampere, or a CPU with AMX."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return torch.cpu._is_amx_tile_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def cores_per_process() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max((cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1)


def default_workers(device: torch.device) -> int:
    return 0 if device.type == "cpu" else min(cores_per_process() - 1, 16)


def describe(device: torch.device) -> str:
    """All the processes' devices, by machine. Every process must call it."""
    machines, name = defaultdict(list), "cpu" if device.type == "cpu" else str(device)
    for host, own in processes.gather((socket.gethostname(), name)):
        machines[host].append(own)
    places = [
        ", ".join(names) + f" of {host}" * (len(machines) > 1) for host, names in machines.items()
    ]
    count = processes.count()
    return f"{count} worker{'s' * (count > 1)} on these devices: {'; '.join(places)}"


def _precision(config: RunConfig) -> str:
    device = best_device()
    if config.precision != "auto":
        require(
            device.type == "cuda" or config.precision != "fp16",
            "--precision fp16 needs a CUDA GPU; use bf16 or fp32",
        )
        return config.precision
    if config.plain:
        return "fp32"
    # The launcher reports an unset precision as "no", so "no" leaves the choice to us.
    profile = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if profile == "fp16" and device.type != "cuda":
        warn("the launch profile asks for fp16, which needs a CUDA GPU; leaving it out")
    elif profile in ("fp16", "bf16"):
        return profile
    gains = device.type != "cpu" or config.gains_from_cpu_bf16
    return "bf16" if gains and has_fast_bf16(device) else "fp32"


def accelerate_state() -> dict:
    """What all of a process's Accelerators share. The first one fixes it, precision included."""
    return AcceleratorState._shared_state


def set_accelerate_state(state: dict) -> None:
    """For Accelerators yet to be made. Those that exist keep theirs."""
    AcceleratorState._shared_state = state


def make_accelerator(config: RunConfig) -> Accelerator:
    """May be called again in one process, with other settings: by a later stage, or a notebook."""
    if processes.is_launched():
        processes.die_with_parent()
    was_distributed = dist.is_initialized()
    if not was_distributed:
        launching.check_launch(best_device().type)
        if notebooks.is_worker():
            notebooks.connect(best_device().type)
        PartialState._shared_state = {}  # A notebook's may have come through the fork.
    precision = _precision(config)
    set_accelerate_state({})
    # Looking for unused parameters also stops DDP from rearranging its buckets after the first
    # step, which would change the order of a sum, and so the bits, after a resume.
    ddp = DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)
    warnings.filterwarnings("ignore", message=".*broadcast_buffers.*")
    accelerator = Accelerator(
        cpu=not _has_accelerator(),
        mixed_precision=precision.replace("fp32", "no"),
        gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=config.accumulate),
        kwargs_handlers=[ddp, AutocastKwargs(cache_enabled=False)],
        dynamo_backend="no",  # A profile's would compile each network whole, over our regions.
    )
    if dist.is_initialized() and not was_distributed:
        atexit.register(_leave_process_group)
    launching.check_connected(accelerator.num_processes)
    sharded = accelerator.distributed_type.value
    require(
        sharded not in ("DEEPSPEED", "FSDP", "MEGATRON_LM"),
        f"the launch profile asks for {sharded}, and only DDP is supported; choose MULTI_GPU",
    )
    return accelerator


def _leave_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@cache
def keep_freed_memory() -> None:
    """Have glibc reuse tensors' memory. Getting fresh pages can be a third of a CPU step's time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)  # The most that it allows.


def fuse_attention(is_on: bool) -> None:
    """On a CPU too."""
    for kernel in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{kernel}_sdp")(is_on)


def configure_kernels(config: RunConfig) -> None:
    if config.threads:
        torch.set_num_threads(config.threads)
    # OpenCV's pool does not survive a fork, and would only compete with torch for the cores.
    cv2.setNumThreads(0)
    fuse_attention(not config.plain)
    torch.backends.cudnn.benchmark = not config.deterministic
    torch.backends.cudnn.deterministic = config.deterministic
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if config.deterministic != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(config.deterministic)

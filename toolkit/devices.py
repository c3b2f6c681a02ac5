"""The Accelerator for a config: device, precision, threads and kernels."""

import atexit
import os
import warnings

import cv2
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import (
    AutocastKwargs,
    DistributedDataParallelKwargs,
    GradientAccumulationPlugin,
)

from toolkit import processes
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


def cores_per_process() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max((cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1)


def default_workers(device: torch.device) -> int:
    return 0 if device.type == "cpu" else min(cores_per_process() - 1, 16)


def _mixed_precision(wanted: str) -> str:
    is_cuda = best_device().type == "cuda"
    if wanted != "auto":
        require(is_cuda or wanted != "fp16", "--precision fp16 needs a CUDA GPU; use bf16 or fp32")
        return "no" if wanted == "fp32" else wanted
    # The launcher reports an unset precision as "no", so "no" leaves the choice to us.
    profile = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if profile == "fp16" and not is_cuda:
        warn("the launch profile asks for fp16, which needs a CUDA GPU; using fp32")
    elif profile in ("fp16", "bf16"):
        return profile
    return "bf16" if is_cuda and torch.cuda.is_bf16_supported(including_emulation=False) else "no"


def make_accelerator(config: RunConfig) -> Accelerator:
    """May be called again in one process, with other settings: by a later stage, or a notebook."""
    if processes.is_launched():
        processes.die_with_parent()
    is_plain = config.plain and config.precision == "auto"
    precision = _mixed_precision("fp32" if is_plain else config.precision)
    # Accelerate keeps the first precision that it sees for the life of the process.
    AcceleratorState._reset_state()
    was_distributed = dist.is_initialized()
    # Looking for unused parameters also stops DDP from rearranging its buckets after the first
    # step, which would change the order of a sum, and so the bits, after a resume.
    ddp = DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)
    warnings.filterwarnings("ignore", message=".*broadcast_buffers.*")
    accelerator = Accelerator(
        cpu=not _has_accelerator(),
        mixed_precision=precision,
        gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=config.accumulate),
        kwargs_handlers=[ddp, AutocastKwargs(cache_enabled=False)],
    )
    if dist.is_initialized() and not was_distributed:
        atexit.register(_leave_process_group)
    launched = int(os.environ.get("WORLD_SIZE", "1"))
    require(
        accelerator.num_processes == launched,
        f"{launched} processes were launched, but they are not connected. For CPU processes, use "
        "accelerate launch --config_file accelerate_configs/cpu_multi.yaml, or torchrun",
    )
    return accelerator


def _leave_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def configure_kernels(config: RunConfig) -> None:
    if config.threads:
        torch.set_num_threads(config.threads)
    # OpenCV's pool does not survive a fork, and would only compete with torch for the cores.
    cv2.setNumThreads(0)
    torch.backends.cudnn.benchmark = not config.deterministic
    torch.backends.cudnn.deterministic = config.deterministic
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if config.deterministic != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(config.deterministic)

"""Process-wide choices of threads, kernels and memory allocation."""

import ctypes
import os
import platform
from functools import cache

import torch

from toolkit.config.run_config import RunConfig
from toolkit.distributed.processes import disable_opencv_threads


@cache
def keep_freed_memory() -> None:
    """Have glibc reuse tensors' memory. Getting fresh pages can be a third of a CPU step's time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)  # The most that it allows.


def fuse_attention(is_on: bool) -> None:
    """Allow or forbid the fused attention kernels, by `is_on`. The switches govern CPUs too."""
    for kernel in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{kernel}_sdp")(is_on)


def configure_kernels(config: RunConfig, device: torch.device) -> None:
    """Set this process's threads, fused kernels and determinism from `config`."""
    if config.threads:
        torch.set_num_threads(config.threads)
    disable_opencv_threads()
    fuse_attention(not config.plain)
    if device.type == "cpu" and not config.plain:
        keep_freed_memory()
    torch.backends.cudnn.benchmark = not config.deterministic
    torch.backends.cudnn.deterministic = config.deterministic
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if config.deterministic != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(config.deterministic)

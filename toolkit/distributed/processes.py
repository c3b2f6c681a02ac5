"""Talking to the other processes of a launch, and ending with them."""

import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from toolkit.distributed.launching import launched_processes
from toolkit.errors import Crash, UserError, require
from toolkit.stopping import STOP_SIGNALS

T = TypeVar("T")


def rank() -> int:
    """Return this process's number, from 0."""
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    """Return the number of processes in the launch."""
    return dist.get_world_size() if dist.is_initialized() else 1


def all_gather(value: T) -> list[T]:
    """Gather every process's `value`, which may be any picklable object, by rank.

    Every process must call it.
    """
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def any_process(condition: object) -> bool:
    """Tell whether `condition` holds on any process. It is cheap enough to ask at every step."""
    if world_size() == 1:
        return bool(condition)
    flag = torch.tensor(
        float(bool(condition)), device="cuda" if "nccl" in dist.get_backend() else "cpu"
    )
    dist.all_reduce(flag)
    return bool(flag)


def on_all_processes(work: Callable[[], T]) -> list[T]:
    """Run `work` on each process and gather the results. A `UserError` on one is raised on all."""
    outcome: T | UserError
    try:
        outcome = work()
    except UserError as error:
        if world_size() == 1:
            raise
        outcome = (Crash if isinstance(error, Crash) else UserError)(str(error))
    outcomes = all_gather(outcome)
    for result in outcomes:
        if isinstance(result, UserError):
            raise result
    return outcomes  # type: ignore[return-value]


def on_main_process(work: Callable[[], T]) -> T:
    """Run `work` on the main process alone. All wait for it, and get its result or its error."""
    return on_all_processes(work if rank() == 0 else lambda: None)[0]  # type: ignore[arg-type,return-value]


def is_launched() -> bool:
    """Tell whether `accelerate launch` or `torchrun` started this process."""
    return "ACCELERATE_DYNAMO_MODE" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ


def die_with_parent() -> None:
    """End this process when its parent dies.

    Otherwise a killed launcher's children would go on writing to the run.
    """
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    if not any(thread.name == "parent-watch" for thread in threading.enumerate()):
        threading.Thread(target=watch, name="parent-watch", daemon=True).start()


def disable_opencv_threads() -> None:
    """Turn off OpenCV's thread pool, which does not survive a fork, without importing OpenCV."""
    os.environ["OPENCV_FOR_THREADS_NUM"] = "1"  # This is for an import that is yet to come.
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)


def start_worker(_: int = 0) -> None:
    """Call first in a helper process, such as a loader's. It then ends with its parent."""
    disable_opencv_threads()
    # Only the thread that hands tensors over reports this way, when the parent hangs up on it.
    sys.excepthook = lambda *_: None
    # A stop signal reaches the whole process group, and a dying worker would abort the save.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    die_with_parent()


def best_device() -> torch.device:
    """Return the fastest device, unless the CPU was asked for. An unusable GPU is an error."""
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"):
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda")
    # The count comes from NVML, which also sees GPUs whose driver is too old for this torch.
    require(
        not torch.cuda.device_count() or torch.cuda._is_in_bad_fork(),
        f"this machine has a GPU, but torch's CUDA {torch.version.cuda} cannot use it. CUDA 13 "
        "needs NVIDIA driver 580 or newer, and nvidia-smi shows yours. Update the driver, or "
        "install a CUDA 12 build: pip install --force-reinstall torch torchvision --index-url "
        "https://download.pytorch.org/whl/cu126. To use the CPU, set CUDA_VISIBLE_DEVICES=",
    )
    # MPS has no backend through which processes could talk.
    uses_mps = torch.backends.mps.is_available() and launched_processes() == 1
    return torch.device("mps" if uses_mps else "cpu")


def has_fast_bf16(device: torch.device) -> bool:
    """Tell whether `device` multiplies bf16 in hardware: a GPU since Ampere, or a CPU with AMX."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return torch.cpu._is_amx_tile_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def cores_per_process() -> int:
    """Return the usable CPU cores, divided by this machine's processes."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max((cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1)


def default_workers(device: torch.device) -> int:
    """Choose the number of loader workers. Without fork, they could not be sent a lambda."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    forks = (chosen or multiprocessing.get_all_start_methods()[0]) == "fork"
    return min(cores_per_process() - 1, 16) if forks and device.type != "cpu" else 0


def describe_devices(device: torch.device) -> str:
    """Describe all the processes' devices, by machine. Every process must call it."""
    machines, name = defaultdict(list), "cpu" if device.type == "cpu" else str(device)
    for host, device_name in all_gather((socket.gethostname(), name)):
        machines[host].append(device_name)
    places = [
        ", ".join(names) + f" of {host}" * (len(machines) > 1) for host, names in machines.items()
    ]
    count = world_size()
    return f"{count} worker{'s' * (count > 1)} on these devices: {'; '.join(places)}"


class _SumOverProcesses(torch.autograd.Function):
    """An all-reduce whose backward is itself, so a gradient penalty can differentiate it twice."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return _SumOverProcesses.apply(gradient)


def sum_over_processes(tensor: Tensor) -> Tensor:
    """Sum `tensor` over all processes, differentiably."""
    return _SumOverProcesses.apply(tensor) if world_size() > 1 else tensor

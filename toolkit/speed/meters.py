"""The time and the memory that a piece of work takes on its device."""

import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from toolkit.distributed import processes
from toolkit.performance.graphs import CALLS_BEFORE_CAPTURE

Work = Callable[[], object]
_TARGET_SECONDS = 2
_FEWEST_REPEATS, _MOST_REPEATS = 5, 100


def latencies(work: Work, device: torch.device, repeats: int | None) -> list[float]:
    """Seconds for each run, after a warm-up. Processes start together, and the slowest counts."""
    warm_ups = 2 + CALLS_BEFORE_CAPTURE * (device.type == "cuda")
    warm = [_timed(work, device) for _ in range(warm_ups)][-1]
    repeats = repeats or min(max(int(_TARGET_SECONDS / warm), _FEWEST_REPEATS), _MOST_REPEATS)
    return [_timed(work, device) for _ in range(repeats)]


def _timed(work: Work, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return max(processes.all_gather(time.perf_counter() - start))


def working_memory(work: Work, device: torch.device) -> int:
    """The most bytes of tensors that one run holds at once, beyond those it started with."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with _Allocations() as allocations:
        work()
    return allocations.peak


class _Allocations(TorchDispatchMode):
    """Follows operators' results until they are freed, for allocators that keep no peak."""

    held = peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # Views and in-place results reuse an argument's storage.
        known = {tensor.untyped_storage() for tensor in tensors_in((args, kwargs))}
        for storage in {tensor.untyped_storage() for tensor in tensors_in(result)} - known:
            self.held += storage.nbytes()
            weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self.held)
        return result

    def _release(self, size: int) -> None:
        self.held -= size


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]

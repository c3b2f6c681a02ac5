"""The time and the memory that a piece of work takes on its device."""

import time
import weakref
from collections.abc import Callable, Sequence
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
# Where the left factor is among each product's arguments.
_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}


def latencies(work: Work, device: torch.device, repeats: int | None) -> list[float]:
    """Time each run in seconds, after a warm-up.

    The processes start together, and the slowest counts.
    """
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
    """Return the most bytes of tensors that one run holds at once, beyond those it started with."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with _Allocations() as allocations:
        work()
    return allocations.peak


class _Allocations(TorchDispatchMode):
    """A mode that follows tensors until they are freed, for allocators that keep no peak."""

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


class _Counter(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.total += _macs(func.overloadpacket.__name__, args, result)
        return result


def count_macs(work: Callable[[], object]) -> int:
    """Run `work` once, backward passes and all."""
    # The fast path runs a whole transformer layer as one operator, which hides its products.
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with _Counter() as counter:
            work()
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)
    return counter.total


def _macs(name: str, args: Sequence[Any], result: Any) -> int:
    if name in _PRODUCTS:
        return result.numel() * args[_PRODUCTS[name]].shape[-1]
    if name in ("convolution", "_convolution"):
        return _convolution(args[0], args[1], result, transposed=args[6])
    if name == "mkldnn_convolution":
        return _convolution(args[0], args[1], result, transposed=False)
    if name == "convolution_backward":
        gradients = sum(args[10][:2])  # They are the input's, the weight's or both.
        return gradients * _convolution(args[1], args[2], args[0], transposed=args[7])

    # Going back through a product takes two of the same size.
    is_backward = name.endswith("_backward")
    passes = 2 if is_backward else 1
    if name.startswith("_scaled_dot_product"):
        query, key, value = args[1:4] if is_backward else args[:3]
        pairs = query.shape[:-1].numel() * key.shape[-2]
        return passes * pairs * (query.shape[-1] + value.shape[-1])
    if name.startswith("mkldnn_rnn_layer"):
        return passes * _recurrence(args[0], args[1:3])
    if name in ("_cudnn_rnn", "_cudnn_rnn_backward"):
        return passes * _recurrence(args[0], args[1])
    return 0


def _convolution(inputs: Tensor, weight: Tensor, outputs: Tensor, transposed: bool) -> int:
    """Count a convolution's MACs.

    A transposed one spreads each input over the kernel; a plain one gathers outputs.
    """
    return (inputs if transposed else outputs).numel() * weight.shape[1:].numel()


def _recurrence(inputs: Tensor, weights: Sequence[Tensor]) -> int:
    return inputs.shape[:-1].numel() * sum(weight.numel() for weight in weights if weight.ndim == 2)

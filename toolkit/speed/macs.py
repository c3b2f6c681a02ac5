"""Multiply-accumulates, counted from the operators that really run.

Matrix products, convolutions, attention's two products and recurrent layers count. Element-wise
work, norms and Fourier transforms do not. PyTorch's own counter is not used because it misses
attention on a CPU and fused recurrent layers, and ignores groups in a convolution's gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# Where the left factor is among each product's arguments.
_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}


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
        gradients = sum(args[10][:2])  # For the input, the weight or both.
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
    """A transposed convolution spreads each input over the kernel; a plain one gathers outputs."""
    return (inputs if transposed else outputs).numel() * weight.shape[1:].numel()


def _recurrence(inputs: Tensor, weights: Sequence[Tensor]) -> int:
    return inputs.shape[:-1].numel() * sum(weight.numel() for weight in weights if weight.ndim == 2)

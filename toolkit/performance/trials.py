"""Comparing a graph's replay with the eager step, from the same state, and leaving no trace."""

import math
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from toolkit.performance.reachable import Reachable

# The largest error to accept, as a share of the eager result's norm.
TOLERANCES = {"fp32": 1e-3, "fp16": 1e-2, "bf16": 3e-2}
# A deep network magnifies rounding, so this many times the eager form's own spread is added.
_SPREADS = 3

Outcome = dict[str, list[Tensor]]
"""What a trial computed, by name. The tensors under one name are compared as one vector."""


class SavedState:
    """A snapshot of the random generators, and of all that some functions and arguments can reach.

    Tensors are copied to the host, where there is room for them.
    """

    def __init__(self, reachable: Reachable, device: torch.device) -> None:
        self._reachable, self._device = reachable, device
        tensors = [tensor for tensor in reachable.of_type(Tensor) if tensor.grad_fn is None]
        self._gradients = [(tensor, tensor.grad) for tensor in tensors if tensor.requires_grad]
        tensors += [gradient for _, gradient in self._gradients if gradient is not None]
        self.copies = [(tensor, on_host(tensor)) for tensor in tensors if _is_writable(tensor)]
        self._host_generators = random.getstate(), np.random.get_state(), torch.get_rng_state()
        if device.type != "cpu":
            self._device_generator = torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        self._reachable.restore()
        for tensor, gradient in self._gradients:
            tensor.grad = gradient
        for tensor, copy in self.copies:
            # Writing to `data` keeps autograd from taking an earlier use for a stale one.
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(copy)
        python, numpy, host = self._host_generators
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(host)
        if self._device.type != "cpu":
            module = torch.get_device_module(self._device)
            module.set_rng_state(self._device_generator, self._device)


def _is_writable(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_meta and 0 not in tensor.stride()


def on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def floats_in(tree: Any) -> list[Tensor]:
    return [
        leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf) and leaf.is_floating_point()
    ]


def disagreement(fast: Outcome, eager: Outcome, repeat: Outcome, precision: str) -> str | None:
    """Describe the mismatch between `fast` and `eager`, or return None.

    `repeat` shows how far eager results vary.
    """
    if _shapes(fast) != _shapes(eager):
        return "its results have other shapes than the eager ones"
    if _shapes(repeat) != _shapes(eager):
        repeat = eager
    for name, expected in eager.items():
        allowed = TOLERANCES[precision] + _SPREADS * _error(repeat[name], expected)
        if (error := _error(fast[name], expected)) > allowed:
            return f"its {name} is {error:.2%} from the eager one, and {allowed:.2%} is allowed"
    return None


def _shapes(outcome: Outcome) -> dict[str, list[torch.Size]]:
    return {name: [tensor.shape for tensor in tensors] for name, tensors in outcome.items()}


def _error(actual: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    """Return the norm of the difference over that of `expected`, wherever that is finite."""
    errors, sizes = [], []
    for got, wanted in zip(actual, expected, strict=True):
        is_finite = wanted.isfinite()
        errors.append(float((got.float() - wanted.float()).where(is_finite, 0).norm()))
        sizes.append(float(wanted.float().where(is_finite, 0).norm()))
    error = math.hypot(*errors) / max(math.hypot(*sizes), 1e-12)
    return math.inf if math.isnan(error) else error

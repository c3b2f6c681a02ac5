"""Running one part of a model alone, on the inputs that it got inside the whole."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from toolkit.speed.meters import tensors_in


@dataclass
class _Call:
    arguments: tuple[tuple, dict[str, Any]]
    autocast: torch.autocast
    trained: list[nn.Parameter] | None
    """The parameters that took gradients, or None if gradients were off."""


def isolate(part: nn.Module, whole: Callable[[], object], device: str) -> Callable[[], None]:
    """Run `whole` once. The result repeats its calls to `part`, and goes back through each."""
    calls = []

    def record(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        arguments = tree_map_only(Tensor, _leaf_copy, (args, kwargs))
        dtype, enabled = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        trained = [parameter for parameter in part.parameters() if parameter.requires_grad]
        autocast = torch.autocast(device, dtype, enabled, cache_enabled=False)
        calls.append(_Call(arguments, autocast, trained if torch.is_grad_enabled() else None))

    with part.register_forward_pre_hook(record, with_kwargs=True):
        whole()

    def replay() -> None:
        for call in calls:
            _repeat(part, call)

    return replay


def _leaf_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _with_gradients(tree: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(tree) if tensor.requires_grad]


def _repeat(part: nn.Module, call: _Call) -> None:
    args, kwargs = call.arguments
    with torch.set_grad_enabled(call.trained is not None), call.autocast:
        outputs = _with_gradients(part(*args, **kwargs))
    sources = [*_with_gradients(call.arguments), *(call.trained or ())]
    if outputs and sources and call.trained is not None:
        # Not `backward`, which would collect in the parameters and wake DDP.
        seeds = [torch.ones_like(output) for output in outputs]
        torch.autograd.grad(outputs, sources, seeds, allow_unused=True)

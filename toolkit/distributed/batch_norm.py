"""Batch norm over all processes. Unlike torch's, it runs on a CPU and differentiates twice."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from toolkit.distributed import processes
from toolkit.errors import require

_STATISTICS = {"mean", "sum", "var", "std", "var_mean", "std_mean", "batch_norm"}


def _synced_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Compute `F.batch_norm` in training mode, with the statistics of the global batch."""
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    variance, mean = torch.var_mean(values, dim=[0, *range(2, input.ndim)], correction=0)
    # One row per process. Merging centred moments avoids the cancellation in E[x²] − E[x]².
    local = torch.stack([mean, variance, torch.full_like(mean, input.numel() // len(mean))])
    rows = (0, 0, 0, 0, processes.rank(), processes.world_size() - processes.rank() - 1)
    means, variances, counts = processes.sum_over_processes(F.pad(local[None], rows)).unbind(1)
    total = counts.detach().sum(0)
    shares = counts.detach() / total
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean) ** 2)).sum(0)
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.detach(), momentum)
        running_var.lerp_(variance.detach() * total / (total - 1), momentum)

    shape = (-1, *[1] * (input.ndim - 2))
    scale = torch.rsqrt(variance + eps) if weight is None else torch.rsqrt(variance + eps) * weight
    output = (values - mean.view(shape)) * scale.view(shape)
    return (output if bias is None else output + bias.view(shape)).to(input.dtype)


class _GlobalStatistics(TorchFunctionMode):
    """A mode in which `F.batch_norm` takes its training statistics over all processes."""

    was_called = has_own_statistics = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm:
            self.was_called = True
            func = _synced_batch_norm if kwargs["training"] else func
        elif getattr(func, "__name__", "") in _STATISTICS:
            self.has_own_statistics = True
        return func(*args, **(kwargs or {}))


def _synced_forward(norm: nn.Module, *args: Any, **kwargs: Any) -> Any:
    # The layer's own `forward` runs, so a subclass keeps whatever it adds.
    is_torchs = type(norm).forward is nn.SyncBatchNorm.forward
    forward: Any = _BatchNorm.forward if is_torchs else type(norm).forward
    if not norm.training or processes.world_size() == 1:
        return forward(norm, *args, **kwargs)
    with _GlobalStatistics() as mode:
        output = forward(norm, *args, **kwargs)
    require(
        mode.was_called or not (mode.has_own_statistics and isinstance(norm, _BatchNorm)),
        f"{type(norm).__name__} computes its own statistics, which would be those of one process. "
        "Have it call torch.nn.functional.batch_norm, or accept that with --sync_batch_norm false",
    )
    return output


def _is_batch_norm(module: nn.Module) -> bool:
    """Tell whether `module` is one of torch's batch norms, or its `forward` calls the function."""
    code = getattr(getattr(type(module), "forward", None), "__code__", None)
    calls_it = code and "batch_norm" in code.co_names and not hasattr(module, "batch_norm")
    return isinstance(module, _BatchNorm) or bool(calls_it)


def synchronise_batch_norms(model: nn.Module) -> None:
    """Have every batch norm in `model` use the statistics of the global batch, in place.

    `Run.prepare` does this. Call it yourself only for a network that you do not prepare.
    """
    for module in model.modules():
        if _is_batch_norm(module):
            module.forward = partial(_synced_forward, module)  # type: ignore[method-assign]

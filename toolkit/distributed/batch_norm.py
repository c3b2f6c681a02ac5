"""Batch norm over all processes. Unlike torch's, it runs on a CPU and differentiates twice."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from toolkit.console import logger
from toolkit.distributed import processes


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

    was_called = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm:
            self.was_called = True
            func = _synced_batch_norm if kwargs["training"] else func
        return func(*args, **(kwargs or {}))


def _synced_forward(norm: _BatchNorm, *args: Any, **kwargs: Any) -> Any:
    # The layer's own `forward` runs, so a subclass keeps whatever it adds.
    is_torchs = type(norm).forward is nn.SyncBatchNorm.forward
    forward = _BatchNorm.forward if is_torchs else type(norm).forward
    if not norm.training or processes.world_size() == 1:
        return forward(norm, *args, **kwargs)
    with _GlobalStatistics() as mode:
        output = forward(norm, *args, **kwargs)
    if not mode.was_called:
        _warn_of_local_statistics(type(norm).__name__)
    return output


@cache
def _warn_of_local_statistics(layer: str) -> None:
    logger.warning(
        f"{layer} does not call torch's batch_norm, so it is not synchronised: any batch "
        "statistics that it takes are those of one process"
    )


def synchronise_batch_norms(model: nn.Module) -> None:
    """Have every batch norm in `model` use the statistics of the global batch, in place.

    `Run.prepare` does this. Call it yourself only for a network that you do not prepare.
    """
    for module in model.modules():
        if isinstance(module, _BatchNorm):
            module.forward = partial(_synced_forward, module)  # type: ignore[method-assign]

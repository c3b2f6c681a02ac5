"""Batch norm over all processes on torch's fused CUDA kernels, in a few launches a layer.

`nn.SyncBatchNorm` uses the same kernels, but waits for the GPU in each layer to drop empty batches,
and has no second derivative.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from toolkit.distributed import processes

_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}


class FusedBatchNorm(torch.autograd.Function):
    """Takes `F.batch_norm`'s arguments, and `unfused`: the same function, twice differentiable."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        momentum: float,
        eps: float,
        unfused: Callable[..., Tensor],
    ) -> Tensor:
        values, channels = _dense(input), input.shape[1]
        count = _as_tensor(input.numel() // channels, input.device)
        local = torch.cat([*torch.batch_norm_stats(values, eps), count])
        rows = _gather_rows(local)
        means, inverse_stds, counts = rows.split(channels, 1)
        counts = counts.view(-1)
        mean, inverse_std = torch.batch_norm_gather_stats_with_counts(
            values, means, inverse_stds, running_mean, running_var, momentum, eps, counts
        )
        ctx.save_for_backward(input, weight, bias)
        ctx.statistics, ctx.eps, ctx.unfused = (mean, inverse_std, counts.int()), eps, unfused
        return torch.batch_norm_elemt(values, weight, bias, mean, inverse_std, eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        input, weight, bias = ctx.saved_tensors
        needed = [ctx.needs_input_grad[index] for index in (0, 3, 4)]
        if torch.is_grad_enabled():  # Under `create_graph`, as for a gradient penalty.
            # As views, so that an earlier use of the same weights stays out of this gradient.
            sources = [None if x is None else x.view_as(x) for x in (input, weight, bias)]
            output = ctx.unfused(sources[0], None, None, *sources[1:], eps=ctx.eps)
            wanted = [
                source for source, is_needed in zip(sources, needed, strict=True) if is_needed
            ]
            found = iter(torch.autograd.grad(output, wanted, gradient, create_graph=True))
            results = [next(found) if is_needed else None for is_needed in needed]
        else:
            mean, inverse_std, counts = ctx.statistics
            operands = _dense(gradient), _dense(input), mean, inverse_std, weight
            *sums, of_weight, of_bias = torch.batch_norm_backward_reduce(*operands, *needed)
            results = [None, of_weight if needed[1] else None, of_bias if needed[2] else None]
            if needed[0]:
                dist.all_reduce(totals := torch.cat(sums))
                results[0] = torch.batch_norm_backward_elemt(*operands, *totals.chunk(2), counts)
        return results[0], None, None, *results[1:], None, None, None


def _gather_rows(local: Tensor) -> Tensor:
    """Every process's `local`, one row each."""
    rank, count, width = processes.rank(), processes.world_size(), len(local)
    dist.all_reduce(rows := F.pad(local, (rank * width, (count - rank - 1) * width)))
    return rows.view(count, width)


@lru_cache(256)
def _as_tensor(count: int, device: torch.device) -> Tensor:
    return torch.full((1,), count, dtype=torch.float32, device=device)


def _dense(tensor: Tensor) -> Tensor:
    layout = _LAYOUTS.get(tensor.ndim, torch.contiguous_format)
    return tensor if tensor.is_contiguous(memory_format=layout) else tensor.contiguous()

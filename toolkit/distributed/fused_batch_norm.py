"""Batch norm over all processes on torch's fused CUDA kernels, in a few launches a layer.

`nn.SyncBatchNorm` uses the same kernels, but waits for the GPU in each layer to drop empty batches,
and has no second derivative.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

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
        values, ctx.exchange = _dense(input), _exchange_for(input)
        means, inverse_stds, counts = ctx.exchange.gather(*torch.batch_norm_stats(values, eps))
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
            wanted: list[Any] = [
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
                total, centred = ctx.exchange.add_up(*sums)
                results[0] = torch.batch_norm_backward_elemt(*operands, total, centred, counts)
        return results[0], None, None, *results[1:], None, None, None


class _Exchange:
    """The buffers of a layer's two all-reduces, and views of them, made once to save operators.

    What a method returns is overwritten by its next call.
    """

    def __init__(self, channels: int, count: int, device: torch.device) -> None:
        rank, size, width = processes.rank(), processes.world_size(), 2 * channels + 1
        zeros = partial(torch.zeros, dtype=torch.float32, device=device)
        # Each process fills its own row, so that the sum holds them all.
        self._before, self._after = zeros(rank * width), zeros((size - rank - 1) * width)
        self._count, self._rows, self._totals = (
            zeros(1) + count,
            zeros(size * width),
            zeros(2 * channels),
        )
        means, inverse_stds, counts = self._rows.view(size, width).split(channels, 1)
        self._columns, self._halves = (means, inverse_stds, counts[:, 0]), self._totals.chunk(2)

    def gather(self, mean: Tensor, inverse_std: Tensor) -> tuple[Tensor, ...]:
        """Every process's mean, inverse standard deviation and count, one row each."""
        torch.cat([self._before, mean, inverse_std, self._count, self._after], out=self._rows)
        dist.all_reduce(self._rows)
        return self._columns

    def add_up(self, first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
        dist.all_reduce(torch.cat([first, second], out=self._totals))
        return self._halves


def _exchange_for(input: Tensor) -> _Exchange:
    """Layers of one size share one, unless they may run at once, on different streams."""
    stream = torch.cuda.current_stream(input.device).cuda_stream if input.is_cuda else 0
    return _cached_exchange(input.shape[1], input.numel() // input.shape[1], input.device, stream)


@lru_cache(256)
@torch.inference_mode(False)
def _cached_exchange(channels: int, count: int, device: torch.device, _stream: int) -> _Exchange:
    return _Exchange(channels, count, device)


def _dense(tensor: Tensor) -> Tensor:
    layout = _LAYOUTS.get(tensor.ndim, torch.contiguous_format)
    return tensor if tensor.is_contiguous(memory_format=layout) else tensor.contiguous()

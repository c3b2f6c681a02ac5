"""Batch norm over all processes. Unlike torch's, it runs on a CPU and differentiates twice."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from toolkit import processes


class _SumOverProcesses(torch.autograd.Function):
    """Its own adjoint, so it has derivatives of every order, as a gradient penalty needs."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return _SumOverProcesses.apply(gradient)


def sum_over_processes(tensor: Tensor) -> Tensor:
    """A differentiable all-reduce; for a loss's denominator over the global batch, say."""
    return _SumOverProcesses.apply(tensor) if processes.count() > 1 else tensor


class SyncedBatchNorm(_BatchNorm):
    """Takes over a batch norm's parameters and buffers, under the same keys."""

    def __init__(self, source: _BatchNorm) -> None:
        super().__init__(
            source.num_features,
            source.eps,
            source.momentum,
            source.affine,
            source.track_running_stats,
        )
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(self, name, getattr(source, name))
        # timm's BatchNormAct2d holds its dropout and activation as children.
        for name, child in source.named_children():
            self.add_module(name, child)
        self.training = source.training

    def _check_input_dim(self, input: Tensor) -> None:
        pass

    def forward(self, input: Tensor) -> Tensor:
        is_shared = self.training and processes.count() > 1
        output = self._normalise(input) if is_shared else super().forward(input)
        for child in self.children():
            output = child(output)
        return output

    def _normalise(self, input: Tensor) -> Tensor:
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        variance, mean = torch.var_mean(values, dim=[0, *range(2, input.ndim)], correction=0)
        # One row per process. Merging centred moments avoids the cancellation in E[x²] − E[x]².
        own = torch.stack([mean, variance, torch.full_like(mean, input.numel() // len(mean))])
        rows = (0, 0, 0, 0, processes.rank(), processes.count() - processes.rank() - 1)
        means, variances, counts = sum_over_processes(F.pad(own[None], rows)).unbind(1)
        total = counts.detach().sum(0)
        shares = counts.detach() / total
        mean = (shares * means).sum(0)
        variance = (shares * (variances + (means - mean) ** 2)).sum(0)
        self._track(mean.detach(), variance.detach() * total / (total - 1))

        shape = (-1, *[1] * (input.ndim - 2))
        scale = torch.rsqrt(variance + self.eps)
        centred = values - mean.view(shape)
        if not self.affine:
            return (centred * scale.view(shape)).to(input.dtype)
        return (centred * (scale * self.weight).view(shape) + self.bias.view(shape)).to(input.dtype)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        if (
            self.running_mean is None
            or self.running_var is None
            or self.num_batches_tracked is None
        ):
            return
        self.num_batches_tracked += 1
        rate = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean, rate)
        self.running_var.lerp_(variance, rate)


def synchronise_batch_norms(module: nn.Module) -> None:
    """Replace every batch norm inside `module`, in place."""
    for name, child in module.named_children():
        if not isinstance(child, _BatchNorm):
            synchronise_batch_norms(child)
        elif not isinstance(child, SyncedBatchNorm):
            setattr(module, name, SyncedBatchNorm(child))

"""CPU stand-ins for the five CUDA kernels of synced batch norm, written from their formulas."""

from contextlib import contextmanager

import torch

from toolkit.distributed import batch_norm


def _axes(x):
    return [0, *range(2, x.ndim)]


def _by_channel(vector, x):
    return vector.reshape(-1, *[1] * (x.ndim - 2))


def batch_norm_stats(x, eps):
    variance, mean = torch.var_mean(x.float(), _axes(x), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    x, means, inverse_stds, running_mean, running_var, momentum, eps, counts
):
    total = counts.sum()
    mean = counts @ means / total
    variance = counts @ (inverse_stds**-2 - eps + (means - mean) ** 2) / total
    running_mean.lerp_(mean, momentum)
    running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, inverse_std, eps):
    scale = inverse_std if weight is None else inverse_std * weight
    output = (x - _by_channel(mean, x)) * _by_channel(scale, x)
    return (output if bias is None else output + _by_channel(bias, x)).to(x.dtype)


def batch_norm_backward_reduce(gradient, x, mean, inverse_std, weight, *needed):
    total = gradient.float().sum(_axes(x))
    moment = (gradient * (x - _by_channel(mean, x))).sum(_axes(x))
    return total, moment, moment * inverse_std, total.clone()


def batch_norm_backward_elemt(gradient, x, mean, inverse_std, weight, total, moment, counts):
    assert counts.dtype == torch.int32
    assert counts.is_contiguous()
    along_input = (x - _by_channel(mean, x)) * _by_channel(inverse_std**2 * moment, x)
    centred = gradient - (_by_channel(total, x) + along_input) / counts.sum()
    scale = inverse_std if weight is None else inverse_std * weight
    return (centred * _by_channel(scale, x)).to(x.dtype)


KERNELS = (
    *(batch_norm_stats, batch_norm_gather_stats_with_counts, batch_norm_elemt),
    *(batch_norm_backward_reduce, batch_norm_backward_elemt),
)


@contextmanager
def fused_on_the_cpu():
    with torch.library._scoped_library("aten", "IMPL") as library:
        for kernel in KERNELS:
            library.impl(kernel.__name__, kernel, "CPU")
        batch_norm._fused_on.add("cpu")
        try:
            yield
        finally:
            batch_norm._fused_on.discard("cpu")

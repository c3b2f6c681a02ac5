"""The segmenter's fast forms, which compute the same things."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from recipes.volumes.networks.decoder import Decoder
from recipes.volumes.networks.encoder import Scorer
from recipes.volumes.networks.network import Network
from recipes.volumes.networks.transformer import Block
from toolkit.distributed import has_fast_bf16
from toolkit.performance import Performance

Predict = Callable[[Tensor], Tensor]


def tune(network: Network, tuning: Performance) -> Network:
    """For training."""
    tuning.compile_regions(tuning.place(network), Block, Scorer, Decoder)
    return network


def predictor(network: Network, tuning: Performance) -> Predict:
    """From windows to logits, for a network that is in place and in eval mode."""
    forward = tuning.compile(network.__call__)
    is_eager_cpu = tuning.device.type == "cpu" and not (tuning.plain or tuning.compiles)
    has_kernels = torch.backends.mkldnn.is_available() and (
        tuning.precision == "fp32" or has_fast_bf16(tuning.device)
    )

    @torch.no_grad()
    def predict(windows: Tensor) -> Tensor:
        with tuning.autocast():
            if not (is_eager_cpu and has_kernels):
                return forward(windows)
            with _OneWindowKernels():
                logits = [forward(window) for window in windows.split(1)]
            return logits[0] if len(logits) == 1 else torch.cat(logits)

    return tuning.graph(predict)


class _OneWindowKernels(TorchFunctionMode):
    """For one window on a CPU, torch picks slow convolutions and a norm that undoes the layout."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.conv3d:
            maps, weight, bias, stride, padding, dilation, groups = args
            maps = maps.contiguous(memory_format=torch.channels_last_3d)
            return torch.mkldnn_convolution(maps, weight, bias, padding, stride, dilation, groups)
        if func is F.instance_norm:
            affine = kwargs["weight"], kwargs["bias"]
            return F.batch_norm(args[0], None, None, *affine, training=True, eps=kwargs["eps"])
        return func(*args, **(kwargs or {}))

"""Speed optimisations, applied from outside to the plain network."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from recipes.volumes.networks.decoder import Decoder
from recipes.volumes.networks.encoder import Block, Scorer
from recipes.volumes.networks.network import Network
from toolkit.distributed import has_fast_bf16
from toolkit.performance import Performance

Predict = Callable[[Tensor], Tensor]


def optimize(model: Network, performance: Performance) -> Network:
    """Move the model to its device for training, and compile its repeated parts if asked."""
    performance.compile_regions(performance.place(model), Block, Scorer, Decoder)
    return model


def predictor(model: nn.Module, performance: Performance) -> Predict:
    """Return a function from windows to logits. The model must be placed, and in eval mode."""
    forward, uses_onednn = performance.compile(model.__call__), _suits_onednn(model, performance)
    return performance.graph(_Predictor(forward, performance, uses_onednn))


@dataclass(frozen=True)
class _Predictor:
    """A predictor. Those for the same model compare equal, so validations share a CUDA graph."""

    forward: Predict
    performance: Performance
    uses_onednn: bool

    @torch.no_grad()
    def __call__(self, windows: Tensor) -> Tensor:
        with self.performance.autocast():
            if not self.uses_onednn:
                return self.forward(windows)
            with _OneDnnKernels():
                return torch.cat([self.forward(window) for window in windows.split(1)])


def _suits_onednn(model: nn.Module, performance: Performance) -> bool:
    """Tell whether this is eager CPU inference of a model with no subclass of `nn.Conv3d`."""
    if performance.device.type != "cpu" or performance.plain or performance.compiles:
        return False
    kinds = {type(module) for module in model.modules() if isinstance(module, nn.Conv3d)}
    has_precision = performance.precision == "fp32" or has_fast_bf16(performance.device)
    return kinds == {nn.Conv3d} and has_precision and torch.backends.mkldnn.is_available()


class _OneDnnKernels(TorchFunctionMode):
    """Faster CPU kernels for a batch of one window.

    At that batch size PyTorch picks a slow convolution, and its instance norm leaves the
    channels-last layout. This calls oneDNN's convolution, and batch norm, which is the same as
    instance norm for one sample. A call in any other form than those matched runs unchanged.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        match func, args, kwargs or None:
            case F.conv3d, (maps, weight, bias, [*stride], [*pad], [*dilation], groups), None if (
                maps.ndim == 5 and weight.dtype == torch.float32
            ):
                maps = maps.contiguous(memory_format=torch.channels_last_3d)
                return torch.mkldnn_convolution(maps, weight, bias, pad, stride, dilation, groups)
            case F.instance_norm, (maps,), {"running_mean": None, "use_input_stats": True} if (
                len(maps) == 1
            ):
                affine = kwargs["weight"], kwargs["bias"]
                return F.batch_norm(maps, None, None, *affine, training=True, eps=kwargs["eps"])
        return func(*args, **(kwargs or {}))

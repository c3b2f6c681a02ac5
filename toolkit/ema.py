"""An exponential moving average (EMA) of a model's weights."""

import copy
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer, is_lazy

from toolkit.updates import Wrapper, unwrapped

RUNNING_STATISTICS = ("running_mean", "running_var")


class EMA(Wrapper):
    """A copy of `model`, in `module`, whose weights trail the model's.

    Parameters and batch norm's running statistics are averaged, and other state is copied.
    Checkpoints hold it under the model's own keys, so its file loads straight into the model.

    Args:
        model: Any network, on its final device. It may be prepared or compiled.
        decay: The share of the average that each update keeps, such as 0.999.

    Example:
        ema = EMA(model, config.ema_decay)
        clock = run.resume(model=model, ema=ema, optimizer=optimizer)
        for batch in run.batches(data):
            ...
            ema.update(model, clock.step)
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        super().__init__()
        self._copy(model)
        self.decay = decay

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @torch.no_grad()
    def update(self, model: nn.Module, step: int) -> None:
        """Move the average towards `model`, after the optimiser's step.

        Args:
            model: The network that this is the average of.
            step: The clock's step before its tick. The decay is at most `step / (step + 9)`, so
                that the initial weights are soon forgotten.
        """
        targets: list[Tensor] = [one for one in model.parameters() if not is_lazy(one)]
        buffers = [one for one in model.buffers() if not is_lazy(one)]
        own = _tensors(self.module)
        if [one.shape for one in own.values()] != [one.shape for one in targets + buffers]:
            own = self._copy_again(model, own)
        averages = list(own.values())[: len(targets)]
        for (name, average), buffer in zip(list(own.items())[len(targets) :], buffers, strict=True):
            if name.endswith(RUNNING_STATISTICS):
                averages.append(average)
                targets.append(buffer)
            elif not name.endswith("num_batches_tracked"):
                average.copy_(buffer)
        torch._foreach_lerp_(averages, targets, 1 - min(self.decay, step / (step + 9)))
        if self._with_extra_state:
            for layer, source in zip(self._with_extra_state, _with_extra_state(model), strict=True):
                layer.set_extra_state(copy.deepcopy(source.get_extra_state()))

    def _copy(self, model: nn.Module) -> None:
        # torch refuses to copy a lazy buffer, or a weight that `weight_norm` or pruning computed.
        computed = {
            id(value): UninitializedBuffer(device=value.device, dtype=value.dtype)  # type: ignore[call-arg]
            if is_lazy(value)
            else value.detach().clone()
            for layer in model.modules()
            for value in chain(vars(layer).values(), layer.buffers(recurse=False))
            if isinstance(value, Tensor) and (is_lazy(value) or not value.is_leaf)
        }
        self.module = copy.deepcopy(unwrapped(model), computed)
        for parameter in self.module.parameters():
            parameter.requires_grad = False
        self._with_extra_state = _with_extra_state(self.module)

    def _copy_again(self, model: nn.Module, averages: dict[str, Tensor]) -> dict[str, Tensor]:
        """Follow a model that has sized a tensor or been pruned, and keep the averages that fit."""
        is_training = self.module.training
        self._copy(model)
        tensors = _tensors(self.module.train(is_training))
        for name, tensor in tensors.items():
            if name in averages and averages[name].shape == tensor.shape:
                tensor.copy_(averages[name])
        return tensors


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and then the buffers, under the names that they have unpruned."""
    named = chain(model.named_parameters(), model.named_buffers())
    return {name.removesuffix("_orig"): tensor for name, tensor in named if not is_lazy(tensor)}


def _with_extra_state(model: nn.Module) -> list[nn.Module]:
    default = nn.Module.get_extra_state
    return [layer for layer in model.modules() if type(layer).get_extra_state is not default]

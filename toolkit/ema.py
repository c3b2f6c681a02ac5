"""An exponential moving average (EMA) of a model's weights."""

import copy
from typing import Any

import torch
from torch import nn

from toolkit.updates import Wrapper, unwrapped

_RUNNING_STATISTICS = ("running_mean", "running_var")


class EMA(Wrapper):
    """A copy of `model`, in `module`, whose weights trail the model's.

    Parameters and batch norm's running statistics are averaged, and other buffers are copied.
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
        self.module = copy.deepcopy(unwrapped(model)).requires_grad_(False)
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
        averages: list[torch.Tensor] = list(self.module.parameters())
        targets: list[torch.Tensor] = list(model.parameters())
        for (name, average), buffer in zip(self.named_buffers(), model.buffers(), strict=True):
            if name.endswith(_RUNNING_STATISTICS):
                averages.append(average)
                targets.append(buffer)
            elif not name.endswith("num_batches_tracked"):
                average.copy_(buffer)
        torch._foreach_lerp_(averages, targets, 1 - min(self.decay, step / (step + 9)))

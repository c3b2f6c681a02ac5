"""Learning rates as functions of the step, so that there is no scheduler to save."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from toolkit.config import settings


@dataclass
class Schedule:
    """A learning rate as a function of the step: a linear warm-up, times a decay.

    Example:
        schedule = Schedule(lr=3e-4, warmup=100, decay="cosine")
        set_learning_rate(optimizer, schedule(clock.step, run.schedule_steps))
    """

    lr: float = 1e-3
    """The peak learning rate."""
    warmup: int = 0
    """Steps over which the learning rate rises to its peak."""
    decay: Literal["constant", "cosine", "linear", "step"] = "constant"
    """Cosine and linear run from the end of the warm-up to `schedule_steps`."""
    floor: float = 0.0
    """The decay goes no lower than this share of the peak."""
    every: int = 100_000
    """Step decay multiplies the learning rate by `factor` at this interval."""
    factor: float = 0.5

    def check(self) -> None:
        settings.check_at_least(0, self, "lr", "warmup")
        settings.check_at_least(1, self, "every")
        settings.check_fractions(self, "floor", "factor")

    def __call__(self, step: int, length: int) -> float:
        """Return the learning rate after `step` finished steps, in a schedule of `length` steps."""
        progress = ramp(step, self.warmup, max(length, self.warmup + 1))
        decayed = {
            "constant": 1.0,
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "linear": 1 - progress,
            "step": self.factor ** (step // self.every),
        }[self.decay]
        return self.lr * ramp(step + 1, 0, self.warmup) * max(decayed, self.floor)


def ramp(step: float, start: float, end: float) -> float:
    """Return 0 while `step` is up to `start`, 1 from `end` on, and a straight line between."""
    return 1.0 if step >= end else 0.0 if step <= start else (step - start) / (end - start)


def set_learning_rate(optimizer: Any, *rates: float) -> None:
    """Set an optimiser's learning rates, in place where a CUDA graph holds them as tensors.

    Args:
        optimizer: Prepared or not.
        *rates: One learning rate for all parameter groups, or one for each.
    """
    groups = optimizer.param_groups
    for group, lr in zip(groups, rates * len(groups) if len(rates) == 1 else rates, strict=True):
        if hasattr(group["lr"], "fill_"):
            group["lr"].fill_(lr)
        else:
            group["lr"] = lr

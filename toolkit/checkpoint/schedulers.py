"""LR schedulers of a fixed length, in a run that is made longer."""

import warnings
from collections.abc import Callable
from typing import Any

from accelerate.scheduler import AcceleratedScheduler
from torch.optim.lr_scheduler import LRScheduler


def torch_scheduler(stateful: Any) -> LRScheduler | None:
    """Return the scheduler that `stateful` is, prepared or not, or else None."""
    inner = stateful.scheduler if isinstance(stateful, AcceleratedScheduler) else stateful
    return inner if isinstance(inner, LRScheduler) else None


def _last_phase(state: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes of the scheduler that comes last in a `SequentialLR`."""
    if "_schedulers" not in state:
        return state
    last = state["_schedulers"][-1]
    return _last_phase(last if isinstance(last, dict) else vars(last))


def _length(state: dict[str, Any]) -> int | None:
    phase = _last_phase(state)
    return phase.get("total_steps") or phase.get("T_max")


def _has_ended(scheduler: LRScheduler) -> bool:
    """Tell whether one more step would raise an error, or climb the cosine again."""
    phase = _last_phase(vars(scheduler))
    if "total_steps" in phase:
        return phase["last_epoch"] >= phase["total_steps"] - 1
    # The schedules of transformers are partial functions.
    keywords = getattr(phase.get("lr_lambdas", [None])[0], "keywords", {})
    length = phase.get("T_max") or keywords.get("num_training_steps")
    return length is not None and phase["last_epoch"] == length


def hold_at_end(stateful: Any, is_due: Callable[[], bool]) -> None:
    """If `stateful` is a scheduler, have it keep its last learning rate, as a `Schedule` does.

    Args:
        stateful: Any object of a checkpoint.
        is_due: Whether the run has reached the end of its schedule. Before that, a cosine may
            be meant to cycle.
    """
    if not (scheduler := torch_scheduler(stateful)):
        return
    kind = type(scheduler)

    def step(self: LRScheduler, *args: Any, **kwargs: Any) -> None:
        if _has_ended(self) and is_due():
            vars(self)["steps_held"] = vars(self).get("steps_held", 0) + 1
        else:
            kind.step(self, *args, **kwargs)

    # A method set on the instance would end up in its state dict.
    scheduler.__class__ = type(kind.__name__, (kind,), {"step": step})


def load_scheduler(scheduler: LRScheduler, saved: dict[str, Any]) -> None:
    """Load `saved`, after the optimiser. A scheduler built with a new length keeps that length."""
    if _length(saved) == _length(vars(scheduler)) or "last_epoch" not in saved:
        scheduler.load_state_dict(saved)
        return
    for group, lr in zip(scheduler.optimizer.param_groups, scheduler.get_last_lr(), strict=True):
        group["lr"] = lr
    steps = saved["last_epoch"] + saved.get("steps_held", 0)
    with warnings.catch_warnings(action="ignore"):  # torch expects the optimiser to step too.
        while scheduler.last_epoch < steps and not _has_ended(scheduler):
            scheduler.step()

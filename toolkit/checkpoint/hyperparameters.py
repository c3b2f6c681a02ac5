"""Letting changed settings reach a resumed optimiser, whose saved state holds the old ones."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

Numbers = dict[str, list[dict[str, Any]]]
"""The numbers in each parameter group, by the optimiser's name."""


class Hyperparameters:
    """The optimisers among a run's named `objects`, and the numbers that they were built with."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self.optimizers: dict[str, Optimizer] = {
            name: getattr(one, "optimizer", one)
            for name, one in objects.items()
            if isinstance(one, Optimizer)
        }
        self.as_built = self.read()
        self._scheduled_lr: float | Tensor | None = None

    def read(self) -> Numbers:
        """Return the present numbers, in the form that JSON gives back."""

        def numbers(group: Mapping[str, Any]) -> dict[str, Any]:
            kept = {key: value for key, value in group.items() if type(value) in (int, float)}
            return kept | ({"betas": list(map(float, group["betas"]))} if "betas" in group else {})

        return {name: list(map(numbers, one.param_groups)) for name, one in self.optimizers.items()}

    def apply_changes(self, old: Numbers, objects: Iterable[Any]) -> None:
        """After loading, set each number that was built otherwise than `old` says.

        The learning rate keeps the share of its first value that a scheduler had brought it to.
        """
        if not old or old == self.as_built:
            return
        for name, optimizer in self.optimizers.items():
            groups = optimizer.param_groups, old.get(name, ()), self.as_built[name]
            for group, before, now in zip(*groups, strict=False):
                changed = {key: new for key, new in now.items() if before.get(key, new) != new}
                peak = "initial_lr" if "initial_lr" in before else "lr"
                if peak in changed and before[peak]:
                    changed["lr"] = group["lr"] / before[peak] * changed[peak]
                elif peak != "lr":
                    changed.pop("lr", None)
                group.update({k: tuple(v) if k == "betas" else v for k, v in changed.items()})
        schedulers = [getattr(one, "scheduler", one) for one in objects]
        for scheduler in schedulers:
            schedulers += getattr(scheduler, "_schedulers", ())
            if hasattr(scheduler, "base_lrs"):
                scheduler.base_lrs = [one["initial_lr"] for one in scheduler.optimizer.param_groups]

    def begin_step(self) -> None:
        """Note a scheduler's learning rate, which will have moved on when the step is logged."""
        group = self._first_group
        self._scheduled_lr = group["lr"] + 0 if "initial_lr" in group else None

    @property
    def lr(self) -> float | Tensor | None:
        """The first optimiser's learning rate in the step that has just been taken."""
        return self._first_group.get("lr") if self._scheduled_lr is None else self._scheduled_lr

    @property
    def _first_group(self) -> dict[str, Any]:
        return next((one.param_groups[0] for one in self.optimizers.values()), {})

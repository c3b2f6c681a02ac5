"""Collecting each step's losses without waiting for the device."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from toolkit.distributed import processes
from toolkit.errors import Diverged
from toolkit.metrics import Means

_MOST_NAMED = 64


class _Step(NamedTuple):
    number: int
    losses: dict[str, Tensor | float]
    samples: Sequence[str]


class LossWindow:
    """The losses since they were last logged.

    `find_culprits(step)` names this process's samples that hold a NaN, at that step or just before.
    """

    def __init__(self, find_culprits: Callable[[int], list[str]] = lambda _: []) -> None:
        self._find_culprits = find_culprits
        self._unread: list[_Step] = []
        self._means = Means()

    def __len__(self) -> int:
        """Count the steps that are still unread."""
        return len(self._unread)

    def add(self, step: int, losses: Mapping[str, Tensor | float], samples: Sequence[str]) -> None:
        kept = {
            key: loss.detach() if isinstance(loss, Tensor) else loss for key, loss in losses.items()
        }
        self._unread.append(_Step(step, kept, samples))

    def read(self) -> dict[str, float]:
        """Fetch the values, and return the latest. Every process must call it, and all raise."""
        unread, self._unread = self._unread, []
        rows = _fetch(unread)
        faults = {
            index: broken
            for index, row in enumerate(rows)
            if (broken := [f"{key} became {x}" for key, x in row.items() if not math.isfinite(x)])
        }
        if processes.any_process(faults):
            index, terms = min(
                fault for part in processes.all_gather(faults) for fault in part.items()
            )
            raise _not_finite(unread[index], terms, self._find_culprits(unread[index].number))
        for row in rows:
            self._means.add(row)
        return rows[-1] if rows else {}

    def take_means(self) -> dict[str, float]:
        """Return the means of what was read, over all processes, and start a new window."""
        means, self._means = self._means, Means()
        return means.merged()


def _fetch(steps: list[_Step]) -> list[dict[str, float]]:
    """Copy the steps' losses from the device in one transfer."""
    remote = [loss for step in steps for loss in step.losses.values() if is_on_device(loss)]
    fetched = iter(torch.stack([loss.reshape(()) for loss in remote]).tolist() if remote else ())  # type: ignore[union-attr]
    return [
        {key: next(fetched) if is_on_device(loss) else float(loss) for key, loss in losses.items()}
        for _, losses, _ in steps
    ]


def is_on_device(value: Tensor | float) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu


def _not_finite(step: _Step, terms: list[str], culprits: list[str]) -> Diverged:
    # Every process's samples, because synced batch norm spreads a NaN to all processes.
    samples, spoilt = _of_all_processes(step.samples), _of_all_processes(culprits)
    cause = f"These samples are not finite: {spoilt}. " if spoilt else ""
    return Diverged(
        f"{', '.join(terms)} at step {step.number}, on {samples}. {cause}Nothing from that step on "
        "was saved. Check the samples, add --skip_bad_steps N, try --precision fp32, or branch "
        "from the last checkpoint with a lower --lr"
    )


def _of_all_processes(own: Sequence[str]) -> str:
    names = list(dict.fromkeys(name for part in processes.all_gather(own) for name in part))
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more

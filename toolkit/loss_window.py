"""Collecting each step's losses without waiting for the device."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from toolkit import processes
from toolkit.errors import UserError
from toolkit.metrics import Means


class LossWindow:
    """The losses since they were last logged."""

    def __init__(self) -> None:
        self._unread: list[tuple[int, dict[str, Tensor | float]]] = []
        self._means = Means()

    def __len__(self) -> int:
        """How many steps are still unread."""
        return len(self._unread)

    def add(self, step: int, losses: Mapping[str, Tensor | float]) -> None:
        kept = {
            key: one.detach() if isinstance(one, Tensor) else one for key, one in losses.items()
        }
        self._unread.append((step, kept))

    def read(self) -> dict[str, float]:
        """Fetch the values, and return the latest. Every process must call it, and all raise."""
        return processes.everywhere(self._read_own)[0]

    def _read_own(self) -> dict[str, float]:
        unread, self._unread = self._unread, []
        tensors = [one for _, row in unread for one in row.values() if isinstance(one, Tensor)]
        fetched = iter(
            torch.stack([one.reshape(()) for one in tensors]).tolist() if tensors else ()
        )
        values: dict[str, float] = {}
        for step, row in unread:
            values = {
                key: next(fetched) if isinstance(one, Tensor) else one for key, one in row.items()
            }
            for key, value in values.items():
                if not math.isfinite(value):
                    raise UserError(
                        f"{key} became {value} at step {step}, and nothing from then on was saved. "
                        "Try --precision fp32, or --init from the last checkpoint with a lower rate"
                    )
            self._means.add(values)
        return values

    def take_means(self) -> dict[str, float]:
        """The means of what was read, over all processes. Starts a new window."""
        means, self._means = self._means, Means()
        return means.merged()

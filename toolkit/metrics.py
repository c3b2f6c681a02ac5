"""Means weighted by count, merged across processes."""

import copy
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

import torch
from accelerate.utils import send_to_device

from toolkit.distributed import processes
from toolkit.errors import require


class Means:
    """Running means by key. A key that some additions lack is averaged over those that have it."""

    def __init__(self) -> None:
        self._terms: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def add(self, values: Mapping[str, SupportsFloat], count: float = 1) -> None:
        """Add `values`, each of which is a mean over `count` samples."""
        for key, value in values.items():
            self._terms[key].append((float(value) * count, count))

    def local(self) -> dict[str, float]:
        """Return the means on this process alone."""
        counts = {key: math.fsum(n for _, n in terms) for key, terms in self._terms.items()}
        return {
            key: math.fsum(total for total, _ in terms) / counts[key]
            for key, terms in self._terms.items()
            if counts[key]
        }

    def merged(self) -> dict[str, float]:
        """Return the means over all processes. Every process must call it."""
        everyone = Means()
        for part in processes.all_gather(self._terms):
            for key, terms in part.items():
                everyone._terms[key] += terms
        return everyone.local()


class RepeatedIndex(int):
    """The index of a sample that every process evaluates, as they must with a sharded model."""


@dataclass
class Evaluation:
    """The outcome of a pass over the evaluation data, the same on every process."""

    tasks: list[dict[str, Any]]
    """One record per sample, in the data's order."""
    means: dict[str, float] = field(default_factory=dict)

    @classmethod
    def gather(cls, records: Mapping[int, Mapping[str, Any]], weight: str = "") -> "Evaluation":
        """Merge all processes' records, and average their numbers. Every process must call it.

        Text, lists and values that are None or not finite stay in the records alone.

        Args:
            records: This process's `{sample index: {metric: value}}`.
            weight: A key of each record by which it counts. By default each counts once.
        """
        merged: dict[int, dict[str, Any]] = {}
        plain = {
            index: {key: _plain(value) for key, value in record.items()}
            for index, record in records.items()
        }
        for part in processes.all_gather(plain):
            if repeated := [i for i in part if i in merged and not isinstance(i, RepeatedIndex)]:
                raise ValueError(f"samples {sorted(repeated)} were evaluated by two processes")
            merged |= part
        require(merged, "none of the evaluation samples could be used")
        tasks = [merged[index] for index in sorted(merged)]
        means = Means()
        for task in tasks:
            numbers = {key: value for key, value in task.items() if isinstance(value, int | float)}
            count = numbers.pop(weight) if weight else 1
            means.add(numbers, count)
        return cls(tasks, {**means.local(), "num_tasks_evaled": len(tasks)})


def compute_metric(metric: Any) -> Any:
    """Compute a torchmetrics metric over all processes, even if some had no samples.

    Every process must call it. The result is on the CPU.

    Args:
        metric: A `Metric` or a `MetricCollection`. It is left as it was.
    """
    if hasattr(metric, "items"):
        return {name: compute_metric(member) for name, member in metric.items()}
    state = send_to_device(metric.metric_state, "cpu") if metric.update_called else None
    parts = [part for part in processes.all_gather(state) if part is not None]
    require(parts, f"no process has updated the {type(metric).__name__}")

    def compute() -> Any:
        merged = copy.deepcopy(metric).cpu()
        merged.distributed_available_fn = lambda: False
        for name, reduction in merged._reductions.items():
            values = [part[name] for part in parts]
            if isinstance(values[0], list):
                setattr(merged, name, [item for value in values for item in value])
            else:
                stacked = torch.stack(values)
                setattr(merged, name, reduction(stacked) if reduction else stacked)
        return merged.compute()

    return processes.on_main_process(compute)


def _plain(value: Any) -> Any:
    """Convert a value to what JSON can hold."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def format_values(values: Mapping[str, float]) -> str:
    """Format `values` on one line, such as "loss 0.1234, psnr 22.47"."""
    return ", ".join(
        f"{key} {value}" if isinstance(value, int) else f"{key} {value:.4g}"
        for key, value in values.items()
    )

"""Measurements as a table and a plot, and the machine that they were made on."""

import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import accelerate
import torch
from tabulate import tabulate

from toolkit import files
from toolkit.distributed import processes


@dataclass(frozen=True)
class Speed:
    """The result of `measure_speed` or `measure_step`. Printing it gives a table."""

    parameters: int
    macs: int
    """Multiply-accumulates per sample."""
    batch_size: int
    """Samples per run, over all processes."""
    latency_ms: float
    """The median time of one run."""
    latency_iqr_ms: float
    """The spread: the range of the middle half of the runs."""
    samples_per_second: float
    peak_memory_mib: float
    """Weights, optimiser state and the most that one run allocates at once, per process."""
    repeats: int
    parts: dict[str, "Speed"] = field(default_factory=dict)

    def __str__(self) -> str:
        return table({"model": self})


def table(speeds: Mapping[str, Speed]) -> str:
    """Format `speeds`, by name, as a text table."""
    rows = []
    for name, speed in speeds.items():
        rows.append([name, *_cells(speed)])
        rows += ([f"- {part}", *_cells(measured)] for part, measured in speed.parts.items())
    headers = ["", "batch", "parameters", "MACs/sample", "median ms", "IQR ms", "samples/s"]
    alignment = ["left", *["right"] * len(headers)]
    return tabulate(rows, [*headers, "peak MiB"], colalign=alignment, disable_numparse=True)


def _cells(speed: Speed) -> list[str]:
    size, unit = next(
        (scale for scale in ((1e9, "G"), (1e6, "M")) if speed.macs >= scale[0]), (1e3, "k")
    )
    return [
        str(speed.batch_size),
        f"{speed.parameters:,}",
        f"{speed.macs / size:.{1 if speed.macs >= 10 * size else 2}f} {unit}",
        f"{speed.latency_ms:,.2f}",
        f"{speed.latency_iqr_ms:,.2f}",
        f"{speed.samples_per_second:,.2f}",
        f"{speed.peak_memory_mib:,.1f}",
    ]


def plot(speeds: Mapping[str, Speed], title: str, path: Path) -> None:
    """Write a bar chart of `speeds`, one row for each name, under `title`, to `path`."""
    from matplotlib.figure import Figure

    panels = {
        "GMACs per sample": [speed.macs / 1e9 for speed in speeds.values()],
        "median latency, ms": [speed.latency_ms for speed in speeds.values()],
        "samples per second": [speed.samples_per_second for speed in speeds.values()],
        "peak memory, MiB": [speed.peak_memory_mib for speed in speeds.values()],
    }
    figure = Figure(figsize=(13, 1.3 + 0.45 * len(speeds)), layout="constrained")
    figure.suptitle(title, parse_math=False)
    row = figure.subplots(1, len(panels), sharey=True)
    for axes, (name, values) in zip(row, panels.items(), strict=True):
        axes.bar_label(axes.barh(range(len(speeds)), values), fmt="%.4g", padding=3)
        axes.set_xlabel(name)
        axes.margins(x=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    row[0].set_yticks(range(len(speeds)), list(speeds), parse_math=False)
    row[0].invert_yaxis()
    with files.atomic(path) as partial:
        figure.savefig(partial, dpi=110)


def hardware(device: torch.device) -> dict[str, Any]:
    """Describe the machine on which `device` is measured."""
    cpu_info = Path("/proc/cpuinfo")
    named = cpu_info.exists() and re.search(r"model name\s*: (.+)", cpu_info.read_text())
    processor = named[1] if named else platform.processor() or platform.machine()
    return {
        "device": device.type,
        "name": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
        "processor": processor,
        "processes": processes.world_size(),
        "system": platform.platform(),
    }


def versions() -> dict[str, str]:
    """Return the versions of Python, torch, Accelerate and CUDA."""
    libraries = {"torch": str(torch.__version__), "accelerate": accelerate.__version__}
    cuda = {"cuda": torch.version.cuda} if torch.version.cuda else {}
    return {"python": platform.python_version(), **libraries, **cuda}

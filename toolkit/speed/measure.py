"""Measure a model's inference, or any step that uses it."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from toolkit.distributed import processes
from toolkit.performance.graphs import graphs_paused
from toolkit.speed.macs import count_macs
from toolkit.speed.meters import Work, latencies, tensors_in, working_memory
from toolkit.speed.parts import isolate
from toolkit.speed.report import Speed
from toolkit.updates import evaluating


def measure_speed(
    model: nn.Module,
    *inputs: Any,
    parts: Mapping[str, nn.Module] | None = None,
    repeats: int | None = None,
) -> Speed:
    """Time inference: `model(*inputs)` in eval mode.

    Args:
        model: The network.
        *inputs: Its arguments. The first tensor's length is the batch size.
        parts: Sub-modules to time alone too, by name.
        repeats: Timed runs. By default 5 to 100, in about two seconds.

    Example:
        print(measure_speed(model, torch.randn(8, 3, 224, 224)))
    """
    first = tensors_in(inputs)[0]
    with evaluating(model) as network:
        return measure_step(
            lambda: network(*inputs),
            network,
            len(first),
            parts=parts,
            repeats=repeats,
            device=first.device,
        )


def measure_step(
    step: Work,
    model: nn.Module,
    batch_size: int,
    *,
    optimizers: Sequence[torch.optim.Optimizer] = (),
    parts: Mapping[str, nn.Module] | None = None,
    repeats: int | None = None,
    device: torch.device | None = None,
) -> Speed:
    """Time any step, such as a training update. It really runs, many times.

    Under a launcher, every process must call it.

    Args:
        step: A function of no arguments.
        model: Every network that it uses.
        batch_size: How many samples it takes on this process.
        optimizers: Those whose state counts towards the memory.
        parts: Sub-modules to time alone too, by name.
        repeats: Timed runs. By default 5 to 100, in about two seconds.
        device: By default the model's.
    """
    device = device or next(model.parameters()).device
    whole = _measure(step, model, optimizers, batch_size, device, repeats)
    with _eager():
        replays = {part: isolate(part, step, device.type) for part in (parts or {}).values()}
    measured = {
        name: _measure(replays[part], part, (), batch_size, device, repeats)
        for name, part in (parts or {}).items()
    }
    return dataclasses.replace(whole, parts=measured)


@contextmanager
def _eager() -> Iterator[None]:
    """Graphs and compiled code hide their operators, and their modules' hooks."""
    with graphs_paused(), torch.compiler.set_stance("force_eager"):
        yield


def _measure(
    work: Work,
    model: nn.Module,
    optimizers: Sequence[torch.optim.Optimizer],
    local_samples: int,
    device: torch.device,
    repeats: int | None,
) -> Speed:
    # Time first: its warm-up also creates the optimiser's state and lets cuDNN pick its kernels.
    seconds = latencies(work, device, repeats)
    low, median, high = np.quantile(seconds, [0.25, 0.5, 0.75]).tolist()
    states = tensors_in([dict(optimizer.state) for optimizer in optimizers])
    resident = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers(), *states))
    with graphs_paused() if device.type == "cuda" else _eager():
        memory = resident + working_memory(work, device)
    with _eager():
        macs = count_macs(work)
    samples = sum(processes.all_gather(local_samples))
    return Speed(
        parameters=sum(tensor.numel() for tensor in model.parameters()),
        macs=round(sum(processes.all_gather(macs)) / samples),
        batch_size=samples,
        latency_ms=1000 * median,
        latency_iqr_ms=1000 * (high - low),
        samples_per_second=samples / median,
        peak_memory_mib=max(processes.all_gather(memory)) / 2**20,
        repeats=len(seconds),
    )

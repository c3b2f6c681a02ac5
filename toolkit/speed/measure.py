"""Measure a model's inference, or any step that uses it."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from toolkit.distributed import processes
from toolkit.performance.graphs import graphs_paused
from toolkit.speed.meters import Work, count_macs, latencies, tensors_in, working_memory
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
    """Run eagerly, since graphs and compiled code hide their operators and their modules' hooks."""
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


@dataclass
class _Call:
    arguments: tuple[tuple, dict[str, Any]]
    autocast: torch.autocast
    trained: list[nn.Parameter] | None
    """The parameters that took gradients, or None if gradients were off."""


def isolate(part: nn.Module, whole: Callable[[], object], device: str) -> Callable[[], None]:
    """Run `whole` once. The result repeats its calls to `part`, and goes back through each."""
    calls = []

    def record(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        arguments = tree_map_only(Tensor, _leaf_copy, (args, kwargs))
        dtype, enabled = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        trained = [parameter for parameter in part.parameters() if parameter.requires_grad]
        autocast = torch.autocast(device, dtype, enabled, cache_enabled=False)
        calls.append(_Call(arguments, autocast, trained if torch.is_grad_enabled() else None))

    with part.register_forward_pre_hook(record, with_kwargs=True):
        whole()

    def replay() -> None:
        for call in calls:
            _repeat(part, call)

    return replay


def _leaf_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _with_gradients(tree: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(tree) if tensor.requires_grad]


def _repeat(part: nn.Module, call: _Call) -> None:
    args, kwargs = call.arguments
    with torch.set_grad_enabled(call.trained is not None), call.autocast:
        outputs = _with_gradients(part(*args, **kwargs))
    sources = [*_with_gradients(call.arguments), *(call.trained or ())]
    if outputs and sources and call.trained is not None:
        # Calling `backward` would collect in the parameters and wake DDP.
        seeds = [torch.ones_like(output) for output in outputs]
        torch.autograd.grad(outputs, sources, seeds, allow_unused=True)

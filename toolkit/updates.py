"""The parts of an update that accumulation, DDP and mixed precision make easy to get wrong."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from toolkit.batching import split
from toolkit.distributed.processes import sum_over_processes
from toolkit.errors import require

Batch = TypeVar("Batch")
_splitting: WeakSet[Accelerator] = WeakSet()


class Wrapper(nn.Module):
    """A module that stands for the network in its `module`, as an `EMA` does."""

    module: nn.Module


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the network inside a DDP wrapper or an `EMA`, or else `model` itself."""
    return (
        model.module if isinstance(model, nn.parallel.DistributedDataParallel | Wrapper) else model
    )


def micro_batches(batch: Batch, accelerator: Accelerator, *models: nn.Module) -> Iterator[Batch]:
    """Split a batch into `--accumulate` parts. DDP shares gradients on the last part only.

    Unlike `accelerator.accumulate` it keeps no counter, so a step may use it once per optimiser.

    Args:
        batch: Tensors with samples along the first axis, and lists with an item per sample, in
            any nesting of dicts, lists and tuples.
        accelerator: The run's.
        *models: The prepared networks that the loop's `backward` reaches.

    Example:
        for part in micro_batches(batch, accelerator, model):
            accelerator.backward(loss_on(part))
        step_optimizer(optimizer, accelerator)
    """
    count = accelerator.gradient_accumulation_steps
    _splitting.add(accelerator)
    for number, part in enumerate(split(batch, count)):
        with ExitStack() as stack:
            for model in models if number < count - 1 else ():
                stack.enter_context(accelerator.no_sync(model))
            yield part


def guard_accumulation(accelerator: Accelerator, optimizers: Iterable[Any]) -> None:
    """Refuse an update that was not split, since `accelerator.backward` has divided its loss."""
    count, backward, passes = accelerator.gradient_accumulation_steps, accelerator.backward, [0]

    def counted(*args: Any, **kwargs: Any) -> None:
        passes[0] = (passes[0] + 1) % count
        backward(*args, **kwargs)

    def check(*_: object) -> None:
        require(
            accelerator in _splitting and not passes[0],
            f"--accumulate {count} needs each backward pass inside "
            "`for part in micro_batches(batch, accelerator, model)`, and this loop's is not",
        )

    accelerator.backward = counted
    for optimizer in optimizers:
        optimizer.register_step_pre_hook(check)


def global_denominator(count: Tensor | float, accelerator: Accelerator) -> Tensor:
    """Return the divisor that turns a summed loss into a mean over the global batch.

    Gradients and logged losses are averaged over processes and micro-batches, so this is the
    global count over their number. Every process must call it. It never waits for the device.

    Args:
        count: How many terms this process's whole batch has. A global count of 0 is taken as 1.
        accelerator: The run's.

    Example:
        tokens = global_denominator((batch["labels"] != -100).sum(), accelerator)
        for part in micro_batches(batch, accelerator, model):
            accelerator.backward(summed_loss(part) / tokens)
    """
    if not isinstance(count, Tensor):
        count = torch.full((), count, device=accelerator.device)
    total = sum_over_processes(count.detach().to(accelerator.device, torch.float32))
    parts = accelerator.num_processes * accelerator.gradient_accumulation_steps
    return total.masked_fill(total == 0, 1) / parts


def step_optimizer(
    optimizer: Any, accelerator: Accelerator, clip_norm: float = 0.0
) -> Tensor | None:
    """Clip if asked, step, and clear the gradients. Returns their norm before any clipping.

    Args:
        optimizer: A prepared optimiser.
        accelerator: The run's.
        clip_norm: The largest gradient norm. With 0 nothing is clipped or returned.
    """
    norm = None
    if clip_norm:
        # Accelerate's own clipping unscales every optimiser, which is wrong with two under fp16.
        accelerator.unscale_gradients(optimizer)
        parameters = [
            parameter for group in optimizer.param_groups for parameter in group["params"]
        ]
        norm = nn.utils.clip_grad_norm_(parameters, clip_norm)
        if hasattr(norm, "full_tensor"):  # FSDP's is in parts.
            norm = norm.full_tensor()
    optimizer.step()
    optimizer.zero_grad()
    return norm


def mean_losses(parts: Iterable[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Average `parts`, one dict of losses per micro-batch, without waiting for the device."""
    first, *others = list(parts) or [{}]
    if not others:
        return {key: value.detach() for key, value in first.items()}
    return {
        key: torch.stack([part[key].detach() for part in (first, *others)]).mean() for key in first
    }


@contextmanager
def frozen(module: nn.Module | None) -> Iterator[Any]:
    """Yield `module` without DDP's wrapper. Gradients pass through it, and none collect in it.

    Example:
        with frozen(discriminator) as fixed:
            accelerator.backward(-fixed(generator(noise)).mean())
    """
    trainable = (
        [parameter for parameter in module.parameters() if parameter.requires_grad]
        if module
        else []
    )
    try:
        for parameter in trainable:
            parameter.requires_grad_(False)
        yield module and unwrapped(module)
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[Any]:
    """Yield `model` without DDP's or an EMA's wrapper, in eval mode and with gradients off."""
    model = unwrapped(model)
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            yield model.eval()
    finally:
        for module, training in modes.items():
            module.training = training

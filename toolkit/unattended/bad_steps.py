"""`--skip_bad_steps`: undoing a step whose losses or weights are not finite."""

import itertools
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from toolkit import files
from toolkit.clock import Clock
from toolkit.config.run_config import RunConfig
from toolkit.console import logger
from toolkit.data.loader import training_loader
from toolkit.data.sampling import Indexable, Transform
from toolkit.distributed import processes
from toolkit.errors import Diverged

SKIPPED = "skipped_steps.json"


class BadSteps:
    """A copy of the networks and optimisers from before each step, and the steps undone so far."""

    def __init__(
        self, modules: list[nn.Module], optimizers: list[Optimizer], folder: Path, limit: int
    ) -> None:
        self._modules, self._optimizers = modules, optimizers
        self._path, self._limit = folder / SKIPPED, limit
        self._steps: list[int] = files.read_json(self._path) if self._path.is_file() else []
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._moments: list[dict] = []
        self._buffers: list[dict] = []
        self._is_bad = False
        self.end_step()

    def undo_if_bad(self, step: int, losses: Mapping[str, Tensor | float]) -> bool:
        """Undo the step that has just been taken, if it is bad. Every process must call it."""
        # A fixed mask may hold -inf. A maximum shows both NaN and +inf.
        values = [
            one.detach().max() for one in self._tensors() if one.numel() and one.is_floating_point()
        ]
        is_bad = not all(value < math.inf for value in values)
        is_bad |= not all(torch.as_tensor(loss).isfinite().all() for loss in losses.values())
        self._is_bad = processes.any_process(is_bad) or step in self._steps
        if not self._is_bad:
            return False
        if step not in self._steps:
            if len(self._steps) >= self._limit:
                raise Diverged(
                    f"step {step} is not finite, and --skip_bad_steps {self._limit} is used up "
                    f"(see {self._path}). Raise it, or branch with a lower --lr"
                )
            self._steps.append(step)
            processes.on_main_process(lambda: files.write_json(self._path, self._steps))
        logger.warning(f"skipped step {step}, which was not finite")
        self._restore()
        return True

    @torch.no_grad()
    def end_step(self) -> None:
        """Take the copy for the next step."""
        if self._is_bad:  # The loop may have updated an EMA since.
            self._is_bad = False
            self._restore()
        self._copies.clear()
        self._copies += [(tensor, tensor.clone()) for tensor in self._tensors()]
        # A layer may replace a buffer, and not write into it.
        self._buffers = [dict(layer._buffers) for layer in self._layers()]
        self._moments = [
            {parameter: dict(moments) for parameter, moments in optimizer.state.items()}
            for optimizer in self._optimizers
        ]

    def _layers(self) -> list[nn.Module]:
        return [layer for module in self._modules for layer in module.modules()]

    def _tensors(self) -> list[Tensor]:
        tensors: list[object] = []
        for module in self._modules:
            tensors += [*module.parameters(), *module.buffers()]
        for optimizer in self._optimizers:
            tensors += (value for moments in optimizer.state.values() for value in moments.values())
        is_lazy = torch.nn.parameter.is_lazy
        return [one for one in tensors if isinstance(one, Tensor) and not is_lazy(one)]

    @torch.no_grad()
    def _restore(self) -> None:
        for tensor, copy in self._copies:
            tensor.copy_(copy)
        for layer, buffers in zip(self._layers(), self._buffers, strict=True):
            layer._buffers.update(buffers)
        for optimizer, moments in zip(self._optimizers, self._moments, strict=True):
            optimizer.zero_grad()
            optimizer.state.clear()
            optimizer.state.update({parameter: dict(one) for parameter, one in moments.items()})


def find_nan_samples(
    samples: Indexable, transform: Transform | None, config: RunConfig, clock: Clock, step: int
) -> list[str]:
    """Name this process's samples that are not finite, in the batch of `step` and the one before.

    A bad gradient shows only in the next step's loss. The batches are made again from the seed.
    """
    first, found = max(step - 2, 0), []
    drawn = clock.samples - (clock.step - first) * clock.batch_size
    then = Clock(clock.batch_size, step=first, samples=drawn)
    loads = training_loader(samples, then, transform, config, 0, torch.device("cpu"), list)
    for loaded in itertools.islice(loads, step - first):
        has_one_name_each = len(loaded.names) == len(loaded.indices)
        names = loaded.names if has_one_name_each else [f"row {row}" for row in loaded.indices]
        for name, sample in zip(names, loaded.batch, strict=True):
            found += [name] * any(map(_is_not_finite, tree_leaves(sample)))
    return found


def _is_not_finite(value: object) -> bool:
    if isinstance(value, Tensor):
        return not value.isfinite().all()
    return np.asarray(value).dtype.kind == "f" and not np.isfinite(value).all()  # type: ignore[call-overload]

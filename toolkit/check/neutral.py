"""Taking the documented exceptions out of play, so that they cannot hide a fault.

Dropout draws other masks on another number of processes, and a collator pairs other samples.
"""

import copy
import random
from collections.abc import MutableMapping
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from toolkit.check.trace import leaves
from toolkit.data.sampling import Collate, seed_globals
from toolkit.distributed import processes

DROPOUT = "dropout's masks"
NOISE = "noise from torch's global generator"
HOST_DRAWS = "draws from Python's or NumPy's global generator"
_NOISE_OPERATORS = {
    *("rand", "randn", "randint", "rand_like", "randn_like", "randint_like"),
    *("uniform_", "normal_", "random_", "exponential_"),
}


class NeutralDraws(TorchDispatchMode):
    """A mode in which dropout drops nothing, and every sample gets the same noise.

    A draw from a generator that the script made or seeded is left alone, as no exception covers it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_paused = False
        self.is_reseeded = False
        self.used: dict[str, bool] = {}
        self._count = 0
        self._host_state: Any = None

    def begin_step(self, tick: int) -> None:
        """Give all processes the same draws from Python's and NumPy's global generators."""
        random.seed(tick)
        np.random.seed(tick)
        self._host_state = _host_state()

    def end_step(self) -> None:
        if self._host_state and self._host_state != _host_state():
            self.used[HOST_DRAWS] = True
        self._count, self._host_state = 0, None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), func.overloadpacket.__name__
        if self.is_paused or self.is_reseeded or kwargs.get("generator") is not None:
            return result
        if name in ("bernoulli", "bernoulli_"):
            self.used[DROPOUT] = True
            return result.fill_(1)
        if name in _NOISE_OPERATORS and "out" not in kwargs and result.numel():
            self.used[NOISE] = True
            self._count += 1
            torch.default_generator.manual_seed(self._count)
            return result.copy_(func(*map(_first_row, args), **kwargs))
        return result


def _host_state() -> tuple[Any, ...]:
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), bytes(keys), position  # type: ignore[arg-type]


def _first_row(argument: Any) -> Any:
    """Cut a tensor or a shape down to a batch of one."""
    if torch.is_tensor(argument) and argument.ndim:
        return argument[:1].clone(memory_format=torch.contiguous_format)
    return [1, *argument[1:]] if isinstance(argument, list) and argument else argument


def collate_globally(collate: Collate, samples: list[Any], offsets: list[int], tick: int) -> Any:
    """Collate all processes' samples together, as one process would, and keep this one's rows.

    A collator that only pads or joins is left to work as usual. No exception covers its effects.
    """
    count = len(samples)
    if count != len(offsets):  # A micro-batch, which the processes share in the order of rank.
        offsets = list(range(processes.rank() * count, (processes.rank() + 1) * count))
    placed: dict[int, Any] = {}
    for part in processes.all_gather(dict(zip(offsets, samples, strict=True))):
        placed |= part
    seed_globals(tick, "collate")
    state = _host_state(), torch.get_rng_state().tolist()
    everyone = copy.deepcopy([placed[offset] for offset in sorted(placed)])
    shared = _rows(collate(everyone), offsets, len(placed))
    if state != (_host_state(), torch.get_rng_state().tolist()):
        return shared
    usual = collate(samples)
    return shared if _shapes(shared) == _shapes(usual) else usual


def _shapes(batch: Any) -> list[tuple[int, ...]]:
    return [np.shape(leaf) for _, leaf in leaves(batch)]


def _rows(batch: Any, offsets: list[int], count: int) -> Any:
    if isinstance(batch, MutableMapping):
        part = copy.copy(batch)
        part.update({key: _rows(value, offsets, count) for key, value in batch.items()})
        return part
    if isinstance(batch, torch.Tensor | np.ndarray):
        return batch[offsets] if batch.shape[:1] == (count,) else batch
    if not isinstance(batch, list | tuple):
        return batch
    are_fields = all(getattr(item, "shape", ())[:1] == (count,) for item in batch)
    if len(batch) == count and not are_fields:
        return [batch[offset] for offset in offsets]
    return [_rows(item, offsets, count) for item in batch]

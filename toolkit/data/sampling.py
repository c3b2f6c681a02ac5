"""Which sample stands at each position of a run, and which process gets it."""

import hashlib
import random
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch

from toolkit.errors import UserError, require


class Indexable(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


class SkipSample(UserError):
    """The error for a sample that cannot be used. Its message names the sample and the cause.

    Training draws another in its place, the same one on every run. Evaluation leaves it out.
    """


@dataclass(frozen=True)
class Draw:
    """One use of one sample. A transform takes all its randomness from here."""

    index: int
    """The sample's row in the dataset."""
    position: int
    """How many samples the run drew before this one. In evaluation, the index."""
    step: int
    rng: np.random.Generator
    names: list[str] = field(default_factory=list)
    """Add to it what an error should call this sample. By default its `name`, or else its row."""


Transform = Callable[[Any, Draw], Any]
Collate = Callable[[list[Any]], Any]


class SampleOrder:
    """An endless sequence of indices: one fresh permutation for each pass over the data."""

    def __init__(self, size: int, seed: int, stream: str = "train") -> None:
        require(size > 0, "the dataset is empty")
        self.size, self.seed, self.stream = size, seed, stream
        self._epoch, self._permutation = -1, np.empty(0, int)

    def __getitem__(self, position: int) -> int:
        epoch, offset = divmod(position, self.size)
        if epoch != self._epoch:
            rng = rng_for(self.seed, self.stream, "order", epoch)
            self._epoch, self._permutation = epoch, rng.permutation(self.size)
        return int(self._permutation[offset])


def check_batch_size(batch_size: int, accumulate: int, process_count: int) -> None:
    """Refuse a `batch_size` that `process_count` × `accumulate` micro-batches cannot share."""
    shares = process_count * accumulate
    among = f"{process_count} processes" if process_count > 1 else "1 process"
    among += f" with {accumulate} micro-batches each" if accumulate > 1 else ""
    require(
        batch_size % shares == 0,
        f"batch_size {batch_size} cannot be shared evenly by {among}; use a multiple of {shares}",
    )


def local_offsets(batch_size: int, accumulate: int, rank: int, process_count: int) -> list[int]:
    """Return one process's part of a batch.

    Each micro-batch is the same for any number of processes.
    """
    check_batch_size(batch_size, accumulate, process_count)
    return np.arange(batch_size).reshape(accumulate, process_count, -1)[:, rank].ravel().tolist()


def _sequence(seed: int, keys: tuple[int | str, ...]) -> np.random.SeedSequence:
    numbers = [zlib.crc32(key.encode()) if isinstance(key, str) else int(key) for key in keys]
    return np.random.SeedSequence(seed, spawn_key=numbers)


def rng_for(seed: int, *keys: int | str) -> np.random.Generator:
    """Return a generator for `seed` that is independent for each combination of `keys`.

    Example:
        noise = rng_for(config.seed, "noise", clock.step).normal(size=8)
    """
    return np.random.default_rng(_sequence(seed, keys))


def seed_globals(seed: int, *keys: int | str, device: torch.device | None = None) -> None:
    """Seed the global generators of Python, NumPy and torch, for code that takes no generator.

    Args:
        seed: The run's.
        *keys: As for `rng_for`.
        device: Also seed this device's generator.
    """
    number = int(_sequence(seed, ("globals", *keys)).generate_state(1, np.uint64)[0])
    _seed(number, device)


def seed_globals_at(seed: int, *place: int | str, device: torch.device | None = None) -> None:
    """Seed the global generators for the step or the sample that `place` identifies.

    A hash is much quicker than a `SeedSequence`.
    """
    hashed = hashlib.blake2b(" ".join(map(str, (seed, *place))).encode(), digest_size=8)
    _seed(int.from_bytes(hashed.digest()), device)


def _seed(number: int, device: torch.device | None = None) -> None:
    random.seed(number)
    np.random.seed(number % 2**32)
    torch.default_generator.manual_seed(number)
    if device and device.type != "cpu":
        torch.get_device_module(device).manual_seed(number)


@contextmanager
def preserved_globals() -> Iterator[None]:
    """Put the host's global generators back as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)

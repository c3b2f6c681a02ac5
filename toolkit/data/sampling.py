"""Which sample stands at each position of a run, and which process gets it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from toolkit.data.seeding import rng_for
from toolkit.errors import UserError, require


class Indexable(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


class SkipSample(UserError):
    """Raised by a dataset or transform for a sample that cannot be used, naming it and the cause.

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
    """One process's part of a batch. Each micro-batch is the same for any number of processes."""
    check_batch_size(batch_size, accumulate, process_count)
    return np.arange(batch_size).reshape(accumulate, process_count, -1)[:, rank].ravel().tolist()

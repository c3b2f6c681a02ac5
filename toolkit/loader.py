"""Loaders whose every batch is a function of the seed and a position."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, Dataset, default_collate

from toolkit import processes
from toolkit.clock import Clock
from toolkit.errors import UserError, require, warn
from toolkit.seeding import preserved_globals, rng_for, seed_globals

_MAX_REPLACEMENTS = 100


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
    shares = process_count * accumulate
    among = f"{process_count} processes" if process_count > 1 else "1 process"
    among += f" with {accumulate} micro-batches each" if accumulate > 1 else ""
    require(
        batch_size % shares == 0,
        f"batch_size {batch_size} cannot be shared evenly by {among}; use a multiple of {shares}",
    )


def own_offsets(batch_size: int, accumulate: int, rank: int, process_count: int) -> list[int]:
    """One process's part of a batch. Each micro-batch is the same for any number of processes."""
    check_batch_size(batch_size, accumulate, process_count)
    return np.arange(batch_size).reshape(accumulate, process_count, -1)[:, rank].ravel().tolist()


@dataclass
class _Batches(Dataset):
    """Builds a whole batch from a step and its `(index, position)` pairs."""

    samples: Indexable
    transform: Transform | None
    collate: Collate
    seed: int
    stream: str
    replace: bool

    def __getitem__(self, request: tuple[int, list[tuple[int, int]]]) -> Any:
        step, places = request
        skipped: list[str] = []
        try:
            with preserved_globals():
                drawn = [self._draw(*place, step, skipped) for place in places]
        except UserError as error:
            # Returned, because a worker's exception arrives with a traceback in its message.
            return UserError(str(error))
        kept = [pair for pair in drawn if pair]
        batch = self.collate([item for _, item in kept]) if kept else None
        return [index for index, _ in kept], batch, skipped

    def _draw(self, index: int, position: int, step: int, skipped: list[str]) -> Any:
        for attempt in range(_MAX_REPLACEMENTS):
            rng = rng_for(self.seed, self.stream, position, attempt)
            if attempt:
                index = int(rng.integers(len(self.samples)))
            # For datasets and third-party transforms that use the global generators.
            seed_globals(self.seed, self.stream, position, attempt, devices=False)
            try:
                item = self.samples[index]
                if self.transform:
                    item = self.transform(item, Draw(index, position, step, rng))
                return index, item
            except SkipSample as reason:
                skipped.append(str(reason))
                if not self.replace:
                    return None
        raise UserError(
            f"{_MAX_REPLACEMENTS} samples in a row were unusable. The last: {skipped[-1]}"
        )


def _load(
    batches: _Batches, requests: Iterable[Any], workers: int, device: torch.device | None
) -> Iterator[tuple[list[int], Any]]:
    loader = DataLoader(
        batches,
        sampler=requests,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        worker_init_fn=processes.start_worker,
        pin_memory=device is not None and device.type == "cuda",
        generator=torch.Generator(),  # Or starting the loader would draw from the global one.
    )
    reported = set()
    for outcome in loader:
        if isinstance(outcome, UserError):
            raise outcome
        indices, batch, skipped = outcome
        for reason in skipped:
            if reason not in reported:
                reported.add(reason)
                warn(f"{reason}; skipping it", on_any_process=True)
        if indices:
            yield indices, send_to_device(batch, device, non_blocking=True) if device else batch


def _unchanged(batch: Any) -> Any:
    return batch


def infinite_loader(
    samples: Indexable,
    clock: Clock,
    transform: Transform | None = None,
    *,
    seed: int = 0,
    stream: str = "train",
    accumulate: int = 1,
    workers: int = 0,
    device: torch.device | None = None,
    collate: Collate = default_collate,
) -> Iterator[Any]:
    """This process's share of every batch of `clock.batch_size`, from where the clock stands.

    Passes over the data follow each other without a gap, so the data may be smaller than a batch.
    Loaders with different `stream` names are independent. The caller ticks the clock.
    """
    order = SampleOrder(len(samples), seed, stream)
    offsets = own_offsets(clock.batch_size, accumulate, processes.rank(), processes.count())
    starts = zip(itertools.count(clock.step), itertools.count(clock.samples, clock.batch_size))
    requests = (
        (step, [(order[start + offset], start + offset) for offset in offsets])
        for step, start in starts
    )
    batches = _Batches(samples, transform, collate, seed, stream, replace=True)
    return (batch for _, batch in _load(batches, requests, workers, device))


def evaluation_sample(samples: Indexable, transform: Transform, index: int) -> Any:
    """One sample, exactly as `evaluation_loader` makes it."""
    batches = _Batches(samples, transform, _unchanged, 0, "evaluation", replace=False)
    _, (sample,), _ = batches[0, [(index, index)]]
    return sample


def evaluation_loader(
    samples: Indexable,
    transform: Transform | None = None,
    *,
    batch_size: int = 1,
    workers: int = 0,
    device: torch.device | None = None,
    collate: Collate = default_collate,
) -> Iterator[tuple[list[int], Any]]:
    """This process's `(indices, batch)` pairs, in one pass that sees each sample once.

    Whole batches are dealt out, so their contents, and with them the results, are the same for any
    number of processes. Some may get none: run the unwrapped model on them, not DDP's wrapper.
    """
    starts = range(0, len(samples), batch_size)[processes.rank() :: processes.count()]
    requests = [
        (0, [(index, index) for index in range(start, min(start + batch_size, len(samples)))])
        for start in starts
    ]
    batches = _Batches(samples, transform, collate, 0, "evaluation", replace=False)
    return _load(batches, requests, min(workers, len(requests) // 4), device)

"""Loaders whose every batch is a function of the seed and a position."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, Dataset, default_collate

from toolkit import processes
from toolkit.clock import Clock
from toolkit.config import RunConfig
from toolkit.errors import UserError, require, warn
from toolkit.seeding import preserved_globals, rng_for, seed_globals_like
from toolkit.streams import Stream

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


class Request(NamedTuple):
    number: int
    """The sample's row in the dataset."""
    position: int
    item: Any = None
    """The sample itself, where it comes from a stream."""


class Loaded(NamedTuple):
    batch: Any
    indices: list[int]
    names: list[str]
    """What an error should call the samples."""
    skipped: list[str]


@dataclass
class _Batches(Dataset):
    """Builds a whole batch from a step and its requests."""

    samples: Indexable
    transform: Transform | None
    collate: Collate
    seed: int
    stream: str
    replace: bool
    preserves_globals: bool = True

    def __getitem__(self, work: tuple[int, list[Request]]) -> Any:
        step, requests = work
        skipped: list[str] = []
        try:
            with preserved_globals() if self.preserves_globals else nullcontext():
                drawn = [self._draw(request, step, skipped) for request in requests]
        except UserError as error:
            # Returned, because a worker's exception arrives with a traceback in its message.
            return UserError(str(error))
        kept = [pair for pair in drawn if pair]
        batch = self.collate([sample for _, sample in kept]) if kept else None
        names = [name for draw, _ in kept for name in draw.names]
        return Loaded(batch, [draw.index for draw, _ in kept], names, skipped)

    def _draw(self, request: Request, step: int, skipped: list[str]) -> tuple[Draw, Any] | None:
        index, position, item = request
        for attempt in range(_MAX_REPLACEMENTS):
            rng = rng_for(self.seed, self.stream, position, attempt)
            if attempt:
                index, item = int(rng.integers(len(self.samples))), None
            # For datasets and third-party transforms that use the global generators.
            seed_globals_like(rng)
            try:
                item = self.samples[index] if item is None else item
                draw = Draw(index, position, step, rng)
                sample = self.transform(item, draw) if self.transform else item
            except SkipSample as reason:
                skipped.append(str(reason))
                if not self.replace:
                    return None
            else:
                if not draw.names:
                    name = getattr(item, "name", None)
                    draw.names.append(name if isinstance(name, str) else f"row {index}")
                return draw, sample
        raise UserError(
            f"{_MAX_REPLACEMENTS} samples in a row were unusable. The last: {skipped[-1]}"
        )


def _load(
    batches: _Batches, work: Iterable[Any], workers: int, device: torch.device | None
) -> Generator[Loaded]:
    kind, reported = device.type if device else "cpu", set()
    with closing(_fetch(batches, work, workers, pin=kind == "cuda")) as outcomes:
        for loaded in outcomes:
            if isinstance(loaded, UserError):
                raise loaded
            for reason in loaded.skipped:
                if reason not in reported:
                    reported.add(reason)
                    warn(f"{reason}; skipping it", on_any_process=True)
            if kind != "cpu":
                loaded = loaded._replace(batch=send_to_device(loaded.batch, device, True))
            if loaded.indices:
                yield loaded


def _fetch(batches: _Batches, work: Iterable[Any], workers: int, pin: bool) -> Generator[Any]:
    if not (workers or pin):
        yield from map(batches.__getitem__, work)
        return
    fetcher: Any = iter(
        DataLoader(
            batches,
            sampler=work,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=workers,
            worker_init_fn=processes.start_worker,
            pin_memory=pin,
            generator=torch.Generator(),  # Or starting the loader would draw from the global one.
        )
    )
    try:
        yield from fetcher
    finally:
        if workers:
            # They ignore SIGTERM, so one that is stuck would otherwise hang the program's exit.
            fetcher._shutdown_workers()
            for worker in fetcher._workers:
                worker.kill()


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
    batches = _Batches(samples, transform, collate, seed, stream, replace=True)
    work = _work(_in_order(len(samples), seed, stream), clock, accumulate)
    return (loaded.batch for loaded in _load(batches, work, workers, device))


def training_loader(
    samples: Indexable | Stream,
    clock: Clock,
    transform: Transform | None,
    config: RunConfig,
    workers: int,
    device: torch.device,
    collate: Collate,
) -> Generator[Loaded]:
    """`infinite_loader` for a run, which seeds the global generators anew after each batch."""
    seed = config.seed
    if isinstance(samples, Stream):
        row_at, samples = samples.rows_at(clock, seed), samples.spares
        work = _work(lambda at: Request(at, at, row_at(at)), clock, config.accumulate)
    else:
        work = _work(_in_order(len(samples), seed, "train"), clock, config.accumulate)
    batches = _Batches(samples, transform, collate, seed, "train", True, preserves_globals=False)
    return _load(batches, work, workers, device)


def _in_order(size: int, seed: int, stream: str) -> Callable[[int], Request]:
    order = SampleOrder(size, seed, stream)
    return lambda position: Request(order[position], position)


def _work(
    request_at: Callable[[int], Request], clock: Clock, accumulate: int
) -> Iterator[tuple[int, list[Request]]]:
    offsets = own_offsets(clock.batch_size, accumulate, processes.rank(), processes.count())
    starts = zip(itertools.count(clock.step), itertools.count(clock.samples, clock.batch_size))
    return ((step, [request_at(start + offset) for offset in offsets]) for step, start in starts)


def evaluation_sample(samples: Indexable, transform: Transform, index: int) -> Any:
    """One sample, exactly as `evaluation_loader` makes it."""
    batches = _Batches(samples, transform, _unchanged, 0, "evaluation", replace=False)
    return batches[0, [Request(index, index)]].batch[0]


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
    rows = range(len(samples))
    work = [
        (0, [Request(row, row) for row in rows[start : start + batch_size]]) for start in starts
    ]
    batches = _Batches(samples, transform, collate, 0, "evaluation", replace=False)
    loads = _load(batches, work, min(workers, len(work) // 4), device)
    return ((loaded.indices, loaded.batch) for loaded in loads)

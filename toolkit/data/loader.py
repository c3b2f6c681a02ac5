"""Loaders whose every batch is a function of the seed and a position."""

import itertools
import multiprocessing.connection
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, Dataset, default_collate

from toolkit.batching import Collator
from toolkit.clock import Clock
from toolkit.config.run_config import RunConfig
from toolkit.console import logger
from toolkit.data.samplers import order_of, substitute_from
from toolkit.data.sampling import (
    Collate,
    Draw,
    Indexable,
    SkipSample,
    Transform,
    local_offsets,
    preserved_globals,
    rng_for,
    seed_globals_at,
)
from toolkit.data.streams import Stream, is_streamed, require_indexable
from toolkit.distributed import processes
from toolkit.errors import UserError

_MAX_REPLACEMENTS = 100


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


class _Drawn(NamedTuple):
    number: int
    sample: Any
    names: list[str]


@dataclass
class _Batches(Dataset):
    """A dataset whose items are whole batches, each built from a step and its requests."""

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
                kept = [one for one in drawn if one]
                # A random collator goes on from the last sample's seed, so it repeats too.
                batch = self.collate([one.sample for one in kept]) if kept else None
        except UserError as error:
            # It is returned, since a worker's exception arrives with a traceback in its message.
            return UserError(str(error))
        names = [name for one in kept for name in one.names]
        return Loaded(batch, [one.number for one in kept], names, skipped)

    def _draw(self, request: Request, step: int, skipped: list[str]) -> _Drawn | None:
        index, position, item = request
        for attempt in range(_MAX_REPLACEMENTS):
            keys, names = (self.stream, position, attempt), list[str]()
            if attempt:
                index, item = substitute_from(self.samples, rng_for(self.seed, *keys, "row")), None
            # Datasets and third-party transforms may use the global generators.
            seed_globals_at(self.seed, *keys)
            try:
                sample = item = self.samples[index] if item is None else item
                if self.transform:
                    draw = Draw(index, position, step, rng_for(self.seed, *keys), names)
                    sample = self.transform(item, draw)
            except SkipSample as reason:
                skipped.append(str(reason))
                if not self.replace:
                    return None
            else:
                name = getattr(item, "name", None)
                names = names or [name if isinstance(name, str) else f"row {index}"]
                return _Drawn(index, sample, names)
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
                    logger.warning(f"{reason}; skipping it", extra={"all_processes": True})
            if kind != "cpu":
                # Only CUDA keeps the source of a non-blocking copy alive until it is done.
                batch = send_to_device(loaded.batch, device, non_blocking=kind == "cuda")
                loaded = loaded._replace(batch=batch)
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
            generator=torch.Generator(),  # This spares the global generator.
        )
    )
    children = list(fetcher._workers) if workers else []
    try:
        yield from fetcher
    except (OSError, EOFError):
        # A batch's tensors are fetched from its worker, which may have died since it sent them.
        if multiprocessing.connection.wait([child.sentinel for child in children], timeout=2):
            raise RuntimeError("DataLoader worker (pid unknown) exited unexpectedly") from None
        raise
    finally:
        try:
            if children:
                fetcher._shutdown_workers()
        finally:
            # Workers ignore SIGTERM, so a stuck one would otherwise hang the program's exit.
            for child in children:
                child.kill()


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
    """Yield this process's share of every batch of `clock.batch_size`, from where the clock stands.

    Passes over the data follow each other without a gap, so the data may be smaller than a batch.

    Args:
        samples: Anything with `len` and indexing.
        clock: Where to start. The caller ticks it.
        transform: `transform(item, draw)`, which takes its randomness from `draw.rng`.
        seed: Decides the order and every draw.
        stream: Loaders with different names here are independent.
        accumulate: How many micro-batches each batch will be split into.
        workers: Processes that prepare batches. They change nothing but the speed.
        device: Where to move each batch.
        collate: Makes a batch of a list of samples.
    """
    collate = for_micro_batches(collate, accumulate)
    batches = _Batches(samples, transform, collate, seed, stream, replace=True)
    work = _work(_in_order(samples, seed, stream, clock.batch_size), clock, accumulate)
    return (loaded.batch for loaded in _load(batches, work, workers, device))


def for_micro_batches(collate: Collate, count: int, separately: bool = False) -> Collate:
    """Wrap `collate` so that `micro_batches` can split its result.

    The default one needs no wrapper.
    """
    is_plain = not separately and (count == 1 or collate is default_collate)
    return collate if is_plain else Collator(collate, count, separately)


def training_loader(
    samples: Indexable | Stream,
    clock: Clock,
    transform: Transform | None,
    config: RunConfig,
    workers: int,
    device: torch.device,
    collate: Collate,
) -> Generator[Loaded]:
    """Load batches for a `Run`, which reseeds the global generators after each."""
    seed = config.seed
    if isinstance(samples, Stream):
        row_at, samples = samples.rows_at(clock, seed), samples.spares
        work = _work(lambda at: Request(at, at, row_at(at)), clock, config.accumulate)
    else:
        work = _work(_in_order(samples, seed, "train", clock.batch_size), clock, config.accumulate)
    batches = _Batches(samples, transform, collate, seed, "train", True, preserves_globals=False)
    return _load(batches, work, workers, device)


def _in_order(
    samples: Indexable, seed: int, stream: str, batch_size: int
) -> Callable[[int], Request]:
    require_indexable(samples)
    row_at = order_of(samples, seed, stream, batch_size)
    return lambda position: Request(row_at(position), position)


def own_offsets(batch_size: int, accumulate: int) -> list[int]:
    """Return where this process's samples lie in each global batch."""
    return local_offsets(batch_size, accumulate, processes.rank(), processes.world_size())


def _work(
    request_at: Callable[[int], Request], clock: Clock, accumulate: int
) -> Iterator[tuple[int, list[Request]]]:
    offsets = own_offsets(clock.batch_size, accumulate)
    starts = zip(itertools.count(clock.step), itertools.count(clock.samples, clock.batch_size))
    return ((step, [request_at(start + offset) for offset in offsets]) for step, start in starts)


def evaluation_sample(samples: Indexable, transform: Transform, index: int) -> Any:
    """Return row `index` of `samples` after `transform`, as `evaluation_loader` makes it."""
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
    dealt: bool = True,
) -> Iterator[tuple[list[int], Any]]:
    """Yield this process's `(indices, batch)` pairs, in one pass that sees each sample once.

    Whole batches are dealt out, so their contents, and with them the results, are the same for any
    number of processes. Some may get none: run the unwrapped model on them, not DDP's wrapper.

    Args:
        samples: Anything with `len` and indexing, or a `datasets.IterableDataset` that ends.
        transform: `transform(item, draw)`. Its draws are the same in every pass.
        batch_size: Samples per batch on one process.
        workers: The most processes that may prepare batches.
        device: Where to move each batch.
        collate: Makes a batch of a list of samples.
        dealt: Without it, every process gets every batch.
    """
    if is_streamed(samples):
        requests = (Request(row, row, item) for row, item in enumerate(samples))  # type: ignore[arg-type,var-annotated]
    else:
        require_indexable(samples)
        requests = (Request(row, row) for row in range(len(samples)))
    first, stride = (processes.rank(), processes.world_size()) if dealt else (0, 1)
    chunks = iter(lambda: list(itertools.islice(requests, batch_size)), [])
    work: Iterable[Any] = ((0, chunk) for chunk in itertools.islice(chunks, first, None, stride))
    if not is_streamed(samples):
        work = list(work)
        workers = min(workers, len(work) // 4)
    batches = _Batches(samples, transform, collate, 0, "evaluation", replace=False)
    loads = _load(batches, work, workers, device)
    return ((loaded.indices, loaded.batch) for loaded in loads)

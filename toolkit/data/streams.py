"""Data that can only be read in order, shard by shard, served by position like any other."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from torch.utils.data import DataLoader, IterableDataset

from toolkit.clock import Clock
from toolkit.data.fingerprints import content_digest
from toolkit.data.sampling import rng_for
from toolkit.distributed import processes
from toolkit.errors import require

T = TypeVar("T")
Cursor = tuple[int, int, int]
"""A pass, a shard's place in that pass, and a row of the shard."""
_SPARES = 32
# The steps of a pipeline that give the same rows shard by shard. `skip` and `take` do not: each
# shard would skip some rows, and those that were held out for validation would be trained on.
_SHARD_SAFE_STEPS = {
    *("ExamplesIterable", "ArrowExamplesIterable", "RebatchedArrowExamplesIterable"),
    *("MappedExamplesIterable", "FilteredExamplesIterable", "FormattedExamplesIterable"),
    *("SelectColumnsIterable", "InterleavedShardsExamplesIterable"),
    "BufferShuffledExamplesIterable",
}
_UNREPEATABLE = "give its .shuffle() a seed, and move any randomness from .map() to the transform"


class Stream(Generic[T]):
    """A sharded source of rows.

    Each pass reorders the shards, and shuffles each `window` consecutive rows.

    Unlike a shuffle buffer's, a window's content follows from where it starts. So a checkpoint
    needs only that cursor, and a resume loses and repeats nothing.

    Args:
        read: Gives the rows of the shard with this number.
        shards: How many there are.
        spares: Rows to take the place of an unusable one.
        window: How many consecutive rows are shuffled together.
    """

    def __init__(
        self, read: Callable[[int], Iterator[T]], shards: int, spares: Sequence[T], window: int
    ) -> None:
        self._read, self._shards, self.spares, self._window = read, shards, spares, window
        self._clock = Clock()
        self._cursors: dict[int, Cursor] = {}
        """Where windows start, by their first position."""

    def state_dict(self) -> dict[str, Any]:
        """Return the cursor for the clock's position, however far the loader has read ahead."""
        position = self._latest_start()
        return {"position": position, "cursor": list(self._cursors[position])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._cursors = {state["position"]: tuple(state["cursor"])}

    def rows_at(self, clock: Clock, seed: int) -> Callable[[int], T]:
        """Return a function from positions to rows, for positions that rise from the clock's."""
        size, self._clock = self._window, clock
        self._cursors = self._cursors or {clock.samples // size * size: (0, 0, 0)}
        start = self._latest_start()
        arrivals = enumerate(self._rows(self._cursors[start], seed), start)
        windows: dict[int, list[T]] = {}
        orders: dict[int, Any] = {}
        arrived = start - 1

        def row_at(position: int) -> T:
            nonlocal arrived
            # One window ahead, so that the next is ready without a pause.
            while arrived < position + size:
                arrived, (cursor, row) = next(arrivals)
                if arrived % size == 0:
                    self._remember(arrived, cursor)
                windows.setdefault(arrived // size, []).append(row)
            number, offset = divmod(position, size)
            if number not in orders:
                orders.clear()
                orders[number] = rng_for(seed, "window", number).permutation(size)
                for past in [past for past in windows if past < number]:
                    del windows[past]
            return windows[number][orders[number][offset]]

        return row_at

    def _latest_start(self) -> int:
        return max(position for position in self._cursors if position <= self._clock.samples)

    def _remember(self, position: int, cursor: Cursor) -> None:
        needed = self._latest_start()
        self._cursors = {start: kept for start, kept in self._cursors.items() if start >= needed}
        self._cursors[position] = cursor

    def _rows(self, start: Cursor, seed: int) -> Iterator[tuple[Cursor, T]]:
        first_pass, first_place, first_row = start
        for number in itertools.count(first_pass):
            order = rng_for(seed, "shards", number).permutation(self._shards).tolist()
            for place in range(first_place, self._shards):
                rows = itertools.islice(enumerate(self._read(order[place])), first_row, None)
                yield from (((number, place, index), row) for index, row in rows)
                first_row = 0
            first_place = 0


class DatasetStream(Stream):
    """A `datasets.IterableDataset` with exact resume. `run.batches` makes one for you.

    Args:
        dataset: It must give the same rows each time that it is read.
        window: How many consecutive rows are shuffled together. Two windows are kept in memory.
    """

    def __init__(self, dataset: Any, window: int = 1000) -> None:
        require(window > 0, f"window must be at least 1, not {window}")
        shards = dataset.num_shards if _is_shard_safe(dataset._ex_iterable) else 1

        def read(shard: int) -> Iterator[Any]:
            return iter(dataset.shard(shards, shard) if shards > 1 else dataset)

        head = list(
            itertools.islice(itertools.chain.from_iterable(map(read, range(shards))), window)
        )
        require(head, "the dataset is empty")
        # A window longer than the data would put copies of a row in one batch.
        super().__init__(read, shards, head[:_SPARES], len(head))
        self._identity = content_digest([shards, len(head), self.spares])
        require(
            len(set(processes.all_gather(self._identity))) == 1,
            f"the processes read different rows from the streamed dataset; {_UNREPEATABLE}",
        )

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "identity": self._identity}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        require(
            state["identity"] == self._identity,
            "the streamed dataset does not start with the rows that this run was trained on. "
            f"For other data, choose another --path; otherwise {_UNREPEATABLE}",
        )
        super().load_state_dict(state)


def _is_shard_safe(step: Any) -> bool:
    source = getattr(step, "ex_iterable", None)
    return type(step).__name__ in _SHARD_SAFE_STEPS and (source is None or _is_shard_safe(source))


def is_streamed(samples: Any) -> bool:
    """Tell whether `samples` is a `datasets.IterableDataset`. That library is slow to import."""
    return isinstance(samples, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def require_indexable(samples: Any) -> None:
    require(
        not isinstance(samples, DataLoader),
        "a DataLoader cannot resume exactly; pass its dataset, and its collate_fn as collate=",
    )
    require(
        not (is_streamed(samples) or isinstance(samples, Stream)),
        "a stream's place must be saved with each checkpoint; read it through run.batches",
    )
    is_indexable = hasattr(samples, "__len__") and hasattr(samples, "__getitem__")
    has_stub = getattr(type(samples), "__getitem__", None) is IterableDataset.__getitem__
    require(
        is_indexable and not has_stub,
        f"a {type(samples).__name__} cannot resume, since it has no `len` and indexing. Give it "
        "those, or wrap its generator in datasets.IterableDataset.from_generator, or read it "
        "shard by shard with toolkit.data.Stream",
    )

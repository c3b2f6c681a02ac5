"""Data that can only be read in order, shard by shard, served by position like any other."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from toolkit.clock import Clock
from toolkit.data.seeding import rng_for

T = TypeVar("T")
Cursor = tuple[int, int, int]
"""A pass, a shard's place in that pass, and a row of the shard."""


class Stream(Generic[T]):
    """Each pass takes the shards in a fresh order, and each `window` rows in a row are shuffled.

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
        """For where the clock stands, however far the loader has read ahead."""
        position = self._latest_start()
        return {"position": position, "cursor": list(self._cursors[position])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._cursors = {state["position"]: tuple(state["cursor"])}

    def rows_at(self, clock: Clock, seed: int) -> Callable[[int], T]:
        """A function from positions to rows, for positions that rise from the clock's."""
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

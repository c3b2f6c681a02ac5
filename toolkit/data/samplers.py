"""Datasets that bring their own sample order. It is still a function of the seed and position."""

import bisect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from toolkit.data.sampling import Indexable, SampleOrder, rng_for
from toolkit.errors import require

Order = Callable[[int], int]
"""From a position in the run to a row of the dataset."""
_DRAWS_AT_ONCE = 4096


class Sampled(ABC):
    """A dataset that training visits in an order of its own. Evaluation sees each row once."""

    samples: Indexable

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Any:
        return self.samples[index]

    @abstractmethod
    def order(self, seed: int, stream: str, batch_size: int) -> Order: ...

    def substitute(self, rng: np.random.Generator) -> int:
        """Draw a row to take the place of an unusable one."""
        return substitute_from(self.samples, rng)


def order_of(samples: Indexable, seed: int, stream: str, batch_size: int) -> Order:
    if isinstance(samples, Sampled):
        return samples.order(seed, stream, batch_size)
    return SampleOrder(len(samples), seed, stream).__getitem__


def substitute_from(samples: Indexable, rng: np.random.Generator) -> int:
    if isinstance(samples, Sampled):
        return samples.substitute(rng)
    return int(rng.integers(len(samples)))


def _checked(values: ArrayLike, count: int, what: str) -> np.ndarray:
    numbers = np.asarray(values, np.float64)
    require(numbers.shape == (count,), f"{count} {what} are needed, not {list(numbers.shape)}")
    require(
        np.isfinite(numbers).all() and (numbers >= 0).all() and numbers.any(),
        f"the {what} must be finite, not negative, and not all 0",
    )
    return numbers


class Weighted(Sampled):
    """A dataset whose rows are drawn with replacement, each in proportion to its weight.

    Args:
        samples: Anything with `len` and indexing.
        weights: One for each row, such as the inverse of its class's frequency.
    """

    def __init__(self, samples: Indexable, weights: ArrayLike) -> None:
        self.samples = samples
        totals = _checked(weights, len(samples), "weights").cumsum()
        self._bounds = totals / totals[-1]

    def order(self, seed: int, stream: str, batch_size: int) -> Order:
        @lru_cache(1)
        def rows(block: int) -> np.ndarray:
            draws = rng_for(seed, stream, "weighted", block).random(_DRAWS_AT_ONCE)
            return self._bounds.searchsorted(draws, "right")

        return lambda position: int(rows(position // _DRAWS_AT_ONCE)[position % _DRAWS_AT_ONCE])

    def substitute(self, rng: np.random.Generator) -> int:
        return int(self._bounds.searchsorted(rng.random(), "right"))


class Mix(Sampled):
    """An even interleaving of datasets, in which every batch has their proportions.

    Each dataset goes through its own passes. The rows are numbered through all of them in turn.

    Args:
        datasets: Each has `len` and indexing, and may be `Weighted` or a `Mix`.
        weights: Each dataset's share of the samples. By default in proportion to their sizes.
    """

    def __init__(self, datasets: Sequence[Indexable], weights: ArrayLike | None = None) -> None:
        sizes = [len(dataset) for dataset in datasets]
        require(sizes and all(sizes), "a Mix needs datasets, and none may be empty")
        self.datasets = list(datasets)
        self._starts = [0, *itertools.accumulate(sizes)]
        self._weights = _checked(sizes if weights is None else weights, len(sizes), "weights")

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        source = bisect.bisect_right(self._starts, index) - 1
        return self.datasets[source][index - self._starts[source]]

    def order(self, seed: int, stream: str, batch_size: int) -> Order:
        weights = list(map(Fraction, self._weights))  # Fractions are exact at any position.
        sources = [
            (start, order_of(dataset, seed, f"{stream}/{n}", 1), weights[n] / sum(weights[n:]))
            for n, (start, dataset) in enumerate(zip(self._starts, self.datasets, strict=False))
            if weights[n]
        ]

        def row_at(position: int) -> int:
            # Each dataset takes its share of the positions that those before it have left.
            for start, order, share in sources[:-1]:
                taken, remainder = divmod(position * share.numerator, share.denominator)
                if remainder + share.numerator >= share.denominator:
                    return start + order(taken)
                position -= taken
            start, order, _ = sources[-1]
            return start + order(position)

        return row_at

    def substitute(self, rng: np.random.Generator) -> int:
        source = rng.choice(len(self.datasets), p=self._weights / self._weights.sum())
        return self._starts[source] + substitute_from(self.datasets[source], rng)


class LengthGrouped(Sampled):
    """A dataset whose batches hold rows of similar length, to save padding.

    Each pass sees each row once.

    Args:
        samples: Anything with `len` and indexing.
        lengths: One for each row.
        pool: How many batches' worth of shuffled rows are sorted together. More saves more
            padding, and leaves less to chance.
    """

    def __init__(self, samples: Indexable, lengths: ArrayLike, pool: int = 50) -> None:
        require(pool > 0, f"pool must be at least 1, not {pool}")
        require(
            not isinstance(samples, Sampled),
            f"LengthGrouped would ignore the order of a {type(samples).__name__}; give it the rows",
        )
        self.samples, self._pool = samples, pool
        self._lengths = _checked(lengths, len(samples), "lengths")

    def order(self, seed: int, stream: str, batch_size: int) -> Order:
        size = len(self)

        @lru_cache(1)
        def rows(epoch: int) -> np.ndarray:
            rng = rng_for(seed, stream, "grouped", epoch)
            shuffled = rng.permutation(size)
            # The batches that this pass shares with its neighbours stay as they fell.
            whole = shuffled[-epoch * size % batch_size :]
            whole = whole[: len(whole) // batch_size * batch_size]
            pools = np.arange(len(whole)) // (self._pool * batch_size)
            batches = whole[np.lexsort((self._lengths[whole], pools))].reshape(-1, batch_size)
            whole[:] = rng.permutation(batches).ravel()
            return shuffled

        return lambda position: int(rows(position // size)[position % size])

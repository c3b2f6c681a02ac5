"""Splitting a batch into micro-batches, whatever containers its collator chose."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch.utils._pytree import register_pytree_node

from toolkit.errors import require

Route = tuple[Any, ...]
"""The keys and indices that lead from a batch to one of its members."""


class PerSample(list):
    """A list with an item for each sample, where a plain list has one for each field."""


class MicroBatches(list):
    """A batch whose micro-batches were collated separately."""


# So that a CUDA graph finds the tensors in them.
register_pytree_node(PerSample, lambda items: (list(items), None), lambda x, _: PerSample(x))
register_pytree_node(MicroBatches, lambda items: (list(items), None), lambda x, _: MicroBatches(x))


class Collator:
    """A wrapper of `collate` that marks its result, so that `split` cuts it between samples."""

    def __init__(self, collate: Callable[[list], Any], count: int, separately: bool) -> None:
        self._collate, self._count, self._separately = collate, count, separately
        self._per_sample: set[Route] | None = None

    def __call__(self, samples: list) -> Any:
        if self._separately:
            return MicroBatches(map(self._collate, split(PerSample(samples), self._count)))
        if self._count == 1:
            return self._collate(samples)
        if self._per_sample is not None:
            return _marked(self._collate(samples), self._per_sample)
        # One batch cannot tell four fields from four samples. A list of samples doubles with them.
        doubled = copy.deepcopy(samples) + copy.deepcopy(samples)
        batch, size = self._collate(samples), len(samples)
        lengths = dict(_lists(self._collate(doubled)))
        self._per_sample = {
            route
            for route, items in _lists(batch)
            if len(items) == size and len(lengths.get(route, ())) == 2 * size
        }
        return _marked(batch, self._per_sample)


def split(batch: Any, count: int) -> list[Any]:
    """Split `batch` into `count` equal parts, in order."""
    if isinstance(batch, MicroBatches):
        return batch
    if count == 1:
        return [batch]
    batch = _marked(batch, _likely_per_sample(batch, count))
    for route, length in _lengths(batch):
        require(
            length % count == 0,
            f"batch{''.join(f'[{key!r}]' for key in route)} has {length} rows, which "
            f"--accumulate {count} cannot split by sample. If the collator flattens or joins "
            "samples, use run.batches(..., collate=, per_micro_batch=True)",
        )
    return [_part(batch, number, count) for number in range(count)]


def _likely_per_sample(batch: Any, count: int) -> set[Route]:
    """Find the inner lists that are as long as the batch, and whose items are not."""
    lists = {route: items for route, items in _lists(batch) if route}
    if not lists:
        return set()
    lengths = dict(_lengths(batch))
    outside = [
        length
        for route, length in lengths.items()
        if not any(route[:end] in lists for end in range(len(route)))
    ]
    if not outside and len(set(lengths.values())) == 1 and max(lengths.values()) % count == 0:
        return set()
    size = min(outside or map(len, list(lists.values())[:1]))
    return {
        route
        for route, items in lists.items()
        if len(items) == size
        and size % count == 0
        and any(length != size for _, length in _lengths(items))
    }


def _has_rows(value: Any) -> bool:
    is_sized = hasattr(value, "__len__") and not isinstance(value, str | bytes)
    return is_sized and getattr(value, "ndim", 1) > 0


def _fields(value: Any) -> dict[Any, Any] | None:
    """Return the members of a container that `split` goes into, and None for anything else."""
    if isinstance(value, Mapping):
        return dict(value)
    is_plain_list = isinstance(value, list | tuple) and not isinstance(value, PerSample)
    return dict(enumerate(value)) if is_plain_list and any(map(_has_rows, value)) else None


def _walk(value: Any, route: Route = ()) -> Iterator[tuple[Route, Any, bool]]:
    fields = _fields(value)
    yield route, value, fields is not None
    for key, field in (fields or {}).items():
        yield from _walk(field, (*route, key))


def _lists(batch: Any) -> Iterator[tuple[Route, Any]]:
    for route, value, has_fields in _walk(batch):
        if has_fields and not isinstance(value, Mapping):
            yield route, value


def _lengths(batch: Any) -> Iterator[tuple[Route, int]]:
    for route, value, has_fields in _walk(batch):
        if not has_fields and _has_rows(value):
            yield route, len(value)


def _rebuilt(container: Any, fields: dict[Any, Any]) -> Any:
    if isinstance(container, MutableMapping):
        rebuilt = copy.copy(container)
        rebuilt.update(fields)
        return rebuilt
    if isinstance(container, Mapping):
        return fields
    return getattr(container, "_make", list)(fields.values())  # A named tuple stays one.


def _marked(value: Any, per_sample: set[Route], route: Route = ()) -> Any:
    if route in per_sample:
        return PerSample(value)
    if not per_sample or (fields := _fields(value)) is None:
        return value
    marked = {key: _marked(field, per_sample, (*route, key)) for key, field in fields.items()}
    return _rebuilt(value, marked)


def _part(value: Any, number: int, count: int) -> Any:
    if (fields := _fields(value)) is not None:
        return _rebuilt(value, {key: _part(field, number, count) for key, field in fields.items()})
    if not _has_rows(value):
        return value
    size = len(value) // count
    return value[number * size : (number + 1) * size]

"""A `datasets.IterableDataset` as a `Stream`, and the refusal of data that cannot resume."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from toolkit.data.fingerprints import content_digest
from toolkit.data.streams import Stream
from toolkit.distributed import processes
from toolkit.errors import require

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
    """Whether `samples` is a `datasets.IterableDataset`. That library is slow to import."""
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

"""`--stream`: photos read in order from shards, without listing or downloading them all."""

import itertools
from collections.abc import Iterator

from toolkit import files, require
from toolkit.data import ImageShards, Photo, Photos, Stream, photos_in_memory

# Without validation data, a twentieth of the first rows, up to this many, is held out.
_HEAD_ROWS = 2000
# Photos kept in memory, to stand in for unreadable ones.
_SPARES = 32


class StreamedPhotos:
    """From parquet or WebDataset shards, or from `owner/dataset[[:config]:split]`."""

    def __init__(self, source: str, window: int, holds_out: bool) -> None:
        self._shards, self._held_out = ImageShards(source), 0
        head = list(itertools.islice(self._read(0), _HEAD_ROWS if holds_out else _SPARES))
        require(len(head) > holds_out, f"the first shard of {source} has too few rows")
        self._held_out = max(len(head) // 20, 1) if holds_out else 0
        held_out, spares = head[: self._held_out], head[self._held_out :][:_SPARES]
        self.fingerprint = files.digest([self._shards.identity, self._held_out, head[0].source])
        self.held_out: Photos = photos_in_memory(held_out)
        self.spares: Photos = photos_in_memory(spares)
        self.stream = Stream(self._read, len(self._shards), spares, window)

    def _read(self, shard: int) -> Iterator[Photo]:
        rows = enumerate(self._shards.read(shard))
        for number, content in itertools.islice(rows, 0 if shard else self._held_out, None):
            yield Photo(f"row {number} of shard {shard}", content)

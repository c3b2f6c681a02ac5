"""`--stream`: photos read in order from shards, without listing or downloading them all."""

import glob
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import datasets

from toolkit import UserError, files, require
from toolkit.data import IMAGE_SUFFIXES, Photo, Photos, Stream, holds_images, photos_in_memory

_BUILDERS = {".parquet": "parquet", ".tar": "webdataset"}
# Without validation data, a twentieth of the first rows, up to this many, is held out.
_HEAD_ROWS = 2000
# Photos kept in memory, to stand in for unreadable ones.
_SPARES = 32


class StreamedPhotos:
    """From parquet or WebDataset shards, or from `owner/dataset[:split]`."""

    def __init__(self, source: str, window: int, holds_out: bool) -> None:
        self._source, self._held_out = source, 0
        with self._naming_failures():
            self._table, identity = _open(source)
        head = list(itertools.islice(self._read(0), _HEAD_ROWS if holds_out else _SPARES))
        require(len(head) > holds_out, f"the first shard of {source} has too few rows")
        self._held_out = max(len(head) // 20, 1) if holds_out else 0
        held_out, spares = head[: self._held_out], head[self._held_out :][:_SPARES]
        self.fingerprint = files.digest([identity, self._held_out, head[0].source])
        self.held_out: Photos = photos_in_memory(held_out)
        self.spares: Photos = photos_in_memory(spares)
        self.stream = Stream(self._read, self._table.num_shards, spares, window)

    def _read(self, shard: int) -> Iterator[Photo]:
        with self._naming_failures():
            table = self._table.shard(self._table.num_shards, shard)
            columns = _image_columns(self._source, table)
            rows = enumerate(table.select_columns(columns).decode(False))
            for number, row in itertools.islice(rows, 0 if shard else self._held_out, None):
                image = next(filter(None, row.values()), b"")
                content = image if isinstance(image, bytes) else _content(image)
                yield Photo(f"row {number} of shard {shard}", content)

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # The readers' and clients' errors share no base class.
            cause = " ".join(str(error).split())[:200] or type(error).__name__
            raise UserError(f"{self._source} cannot be streamed: {cause}") from None


def _open(source: str) -> tuple[datasets.IterableDataset, str]:
    """The rows, and what identifies them."""
    path = Path(source).expanduser()
    if path.is_dir():
        shards = [path / name for name in files.list_files(path, _BUILDERS)]
    else:
        shards = [path] if path.is_file() else sorted(map(Path, glob.glob(str(path))))  # noqa: PTH207
    name, _, split = source.partition(":")
    if not shards and not path.exists() and files.is_hub_id(name):
        table = datasets.load_dataset(name, split=split or "train", streaming=True)
        return table, f"{source} {table.num_shards}"
    kinds = {_BUILDERS.get(shard.suffix.lower()) for shard in shards}
    require(
        len(kinds) == 1 and None not in kinds,
        f"--stream needs .parquet shards, .tar shards or a Hub dataset, and {source} is none",
    )
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # Or local files would cause a request.
    names = [glob.escape(str(shard.absolute())) for shard in shards]
    table = datasets.load_dataset(kinds.pop(), data_files=names, split="train", streaming=True)
    return table, files.digest((shard.name, shard.stat().st_size) for shard in shards)


def _image_columns(source: str, table: datasets.IterableDataset) -> list[str]:
    """The columns that hold images. A WebDataset has one for each file suffix."""
    features = table.features or table._resolve_features().features
    columns = [name for name, feature in features.items() if holds_images(feature)]
    named = [name for name in columns if name.lower() in ("image", "img")][:1]
    by_suffix = [name for name in columns if f".{name.lower()}" in IMAGE_SUFFIXES]
    require(
        named or by_suffix or len(columns) == 1,
        f"{source} needs one column of images, or one named `image`; it has {list(features)}",
    )
    return named or by_suffix or columns


def _content(image: dict) -> bytes:
    if image["bytes"] or not image["path"]:
        return image["bytes"] or b""
    with datasets.utils.file_utils.xopen(image["path"], "rb") as file:
        return file.read()

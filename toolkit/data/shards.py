"""Images that are read in order from shards, without listing or downloading them all."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import datasets
from datasets.utils.file_utils import xopen

from toolkit import files
from toolkit.data import archives, published
from toolkit.data.hashes import fingerprint_files
from toolkit.data.photos import image_column
from toolkit.errors import UserError, require

_KINDS = (".parquet", ".tar")


class ImageShards:
    """The encoded images in each shard of a dataset, for a `Stream` to read.

    Args:
        source: Parquet or WebDataset shards (a file, a folder or a glob), or `owner/dataset`. A
            dataset, on the Hub or cloned, may end in `[:config]:split`.
    """

    def __init__(self, source: str) -> None:
        self._source = published.parse_source(source)
        self._tars: list[str] = []
        with self._naming_failures():
            self._paths = self._local_shards()
            if self._paths:
                self._open_local(self._paths)
            else:
                builder, split = published.hub_builder(self._source)
                self._tars = published.hub_tars(builder, split)
                self._table = None if self._tars else builder.as_streaming_dataset(split)

    def fingerprint(self, cache: Path) -> str:
        """Hash the content of local shards. Those on the Hub give only their name and number."""
        remote = f"{self._source.text} {len(self)}"
        return fingerprint_files(self._paths, cache) if self._paths else remote

    def __len__(self) -> int:
        return self._table.num_shards if self._table is not None else len(self._tars)

    def read(self, shard: int) -> Iterator[bytes]:
        """Yield one image for each row of the shard number `shard`.

        It is empty if the row has none.
        """
        with self._naming_failures():
            if self._table is None:
                yield from map(archives.main_image, archives.samples_in_tar(self._tars[shard]))
                return
            table = self._table.shard(len(self), shard)
            features = table.features or table._resolve_features().features
            column = image_column(self._source.text, features)
            for row in table.select_columns([column]).decode(False):
                yield _content(row[column])

    def _local_shards(self) -> list[Path]:
        """List the shards on this disk. A Hub id has none."""
        source, path = self._source, files.user_path(self._source.name)
        if path.is_dir():
            names = files.list_files(path, _KINDS)
            if names:
                names = published.files_of_split(source, path, names)
            paths = [path / name for name in names]
        else:
            paths = files.matching(source.text)
        kinds = {path.suffix.lower() for path in paths}
        require(
            (len(kinds) == 1 and kinds <= set(_KINDS))
            or (not paths and not path.exists() and files.is_hub_id(source.name)),
            f"--stream needs .parquet shards, .tar shards or a Hub dataset, and {source.text} is "
            "none",
        )
        return [path.absolute() for path in paths]

    def _open_local(self, paths: list[Path]) -> None:
        if paths[0].suffix.lower() == ".tar":
            self._tars, self._table = list(map(str, paths)), None
            return
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # Local files would cause a request.
        names = [glob.escape(str(path)) for path in paths]
        self._table = datasets.load_dataset(
            "parquet", data_files=names, split="train", streaming=True
        )

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # The readers' and clients' errors share no base class.
            cause = " ".join(str(error).split())[:200] or type(error).__name__
            raise UserError(f"{self._source.text} cannot be streamed: {cause}") from None


def _content(image: dict | bytes | None) -> bytes:
    if not isinstance(image, dict):
        return image or b""
    if image["bytes"] or not image["path"]:
        return image["bytes"] or b""
    with xopen(image["path"], "rb") as file:
        return file.read()

"""A collection of images from a folder, a list, parquet files or the Hub."""

import importlib.resources
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import datasets
import numpy as np
from PIL import Image

from toolkit import files
from toolkit.console import logger
from toolkit.data.images import IMAGE_SUFFIXES, open_image, to_rgb
from toolkit.data.sampling import SkipSample
from toolkit.errors import UserError, require
from toolkit.files import is_hub_id

# The photographs inside scikit-image's wheel; its other samples need a download.
_BUILT_IN = (
    *("astronaut.png", "brick.png", "camera.png", "chelsea.png", "clock_motion.png"),
    *("coffee.png", "coins.png", "grass.png", "gravel.png", "hubble_deep_field.jpg", "ihc.png"),
    *("moon.png", "motorcycle_left.png", "retina.jpg", "rocket.jpg"),
)
_MOST_TRIED = 100
_UNDECODED = datasets.Image(decode=False)


@dataclass(frozen=True)
class Photo:
    """An image that has not been decoded yet."""

    name: str
    source: str | bytes
    collection: str = ""
    """Its collection's fingerprint, so that a replaced file is not equal to the old one."""

    def open(self, at_least: int = 0) -> Image.Image:
        """Raises `SkipSample` if the image is unreadable."""
        name = self.source if isinstance(self.source, str) else self.name
        return open_image(self.source, name, at_least)

    def rgb(self, at_least: int = 0) -> np.ndarray:
        return to_rgb(self.open(at_least))

    def content(self) -> bytes:
        return self.source if isinstance(self.source, bytes) else Path(self.source).read_bytes()


@dataclass(frozen=True)
class Photos:
    """Indexable `Photo`s, read through a `datasets.Dataset` with one undecoded `image` column."""

    table: datasets.Dataset
    names: list[str]
    fingerprint: str
    """From relative names and sizes, so the collection may move."""

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> Photo:
        name = self.names[index]
        image = self.table[index]["image"] or {"bytes": b"", "path": ""}
        return Photo(name, image["bytes"] or image["path"] or b"", self.fingerprint)

    def select(self, indices: Sequence[int]) -> "Photos":
        return Photos(
            self.table.select(indices, keep_in_memory=True),
            [self.names[index] for index in indices],
            files.digest([self.fingerprint, *indices]),
        )

    def hold_out(self, share: float = 0.05, most: int = 500) -> tuple["Photos", "Photos"]:
        """A stable split into (training, validation), with something readable to validate on."""
        training, validation = files.hold_out(self.names, share, most)
        if self._first_readable(validation) is None:
            spare = self._first_readable(training[1:])
            if spare is not None:
                training.remove(spare)
                validation = sorted([*validation, spare])
        return self.select(training), self.select(validation)

    def require_readable(self) -> None:
        """Refuse now what would otherwise fail at the first validation."""
        if self._first_readable(range(len(self))) is None:
            try:
                self[0].open()
            except SkipSample as reason:
                raise UserError(f"no usable picture was found. The first: {reason}") from None

    def _first_readable(self, indices: Sequence[int]) -> int | None:
        for index in indices[:_MOST_TRIED]:
            with suppress(SkipSample):
                self[index].open(at_least=32)
                return index
        return None


def built_in_photos() -> Photos:
    """The photographs that come with scikit-image, which need no download."""
    folder = Path(str(importlib.resources.files("skimage") / "data"))
    return _from_files([str(folder / name) for name in _BUILT_IN], list(_BUILT_IN))


def photos_in_memory(photos: Sequence[Photo]) -> Photos:
    """A collection that holds the encoded content of `photos`."""
    contents, names = [photo.content() for photo in photos], [photo.name for photo in photos]
    rows = {"image": [{"bytes": content, "path": None} for content in contents]}
    table = datasets.Dataset.from_dict(rows, datasets.Features({"image": _UNDECODED}))
    return Photos(table, names, files.digest(zip(names, map(len, contents), strict=True)))


def open_photos(source: str, cache: Path) -> Photos:
    """Open a collection of images, without decoding any.

    Args:
        source: A folder tree, one image, a list file, parquet files, or `owner/dataset[:split]`.
        cache: Where converted tables are kept.
    """
    path = Path(source).expanduser()
    if path.is_dir():
        if names := files.list_files(path, IMAGE_SUFFIXES):
            return _from_files([f"{path.absolute()}/{name}" for name in names], names)
        tables = files.list_files(path, [".parquet"])
        require(tables, f"the folder {source} holds no images and no parquet files")
        return _from_parquet(source, [path / name for name in tables], cache)
    if path.is_file():
        if path.suffix.lower() == ".parquet":
            return _from_parquet(source, [path], cache)
        if path.suffix.lower() in IMAGE_SUFFIXES:
            return _from_files([str(path.absolute())], [path.name])
        return _from_list(path)
    name, _, split = source.partition(":")
    require(is_hub_id(name), f"{source} does not exist")
    try:
        table = datasets.load_dataset(name, split=split or "train")
    except Exception as error:  # The Hub client's errors share no base class.
        cause = " ".join(str(error).split())[:200]
        raise UserError(
            f"{source} is not on this disk, and the Hub did not give it: {cause}"
        ) from None
    return _from_table(source, table, files.digest([source, len(table)]))


def _from_files(paths: list[str], names: list[str]) -> Photos:
    for path in paths:
        require(
            path.encode(errors="replace").decode() == path,
            f"the name {path!r} is not UTF-8; rename the file",
        )
    table = datasets.Dataset.from_dict({"image": paths}).cast_column("image", _UNDECODED)
    return Photos(table, names, files.digest(zip(names, map(_size, paths), strict=True)))


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size  # noqa: PTH116  (Path is slow by the hundred thousand.)
    except OSError:
        return -1


def _from_list(path: Path) -> Photos:
    """One image per line: absolute, or relative to the list, or to the working folder."""
    lines = [line.strip().rstrip(",;").strip("\"'") for line in files.read_text(path).splitlines()]
    lines = [line for line in lines if line and not line.startswith("#")]
    is_image = [line.lower().endswith(IMAGE_SUFFIXES) for line in lines]
    require(any(is_image), f"{path} lists no images; it should hold one path per line")
    first = is_image.index(True)  # What comes before is a title or a header.
    for line, fits in zip(lines[first:], is_image[first:], strict=True):
        require(fits, f"{path} should hold one image path per line, but has {line[:80]!r}")
    entries = [
        Path(PureWindowsPath(line).as_posix() if "\\" in line else line).expanduser()
        for line in lines[first:]
    ]
    bases = (path.absolute().parent, Path.cwd())
    base = max(bases, key=lambda base: sum((base / entry).exists() for entry in entries[:100]))
    paths = [os.path.normpath(base / entry) for entry in entries]
    missing = [file for file in paths if _size(file) < 0]
    require(len(missing) < len(paths), f"none of the images in {path} exists, such as {entries[0]}")
    if missing:
        logger.warning(f"{len(missing)} of the images in {path} do not exist, such as {missing[0]}")
    root = os.path.commonpath([file.rpartition("/")[0] or "/" for file in paths])
    return _from_files(paths, [file.removeprefix(root).lstrip("/") for file in paths])


def _from_parquet(source: str, paths: list[Path], cache: Path) -> Photos:
    try:
        table = datasets.Dataset.from_parquet(
            list(map(str, paths)), cache_dir=str(cache / "datasets")
        )
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise UserError(f"{source} cannot be read as parquet: {error.__cause__ or error}") from None
    return _from_table(
        source, table, files.digest((path.name, path.stat().st_size) for path in paths)
    )


def _from_table(source: str, table: datasets.Dataset, fingerprint: str) -> Photos:
    columns = [name for name, feature in table.features.items() if holds_images(feature)]
    columns = [name for name in columns if name.lower() in ("image", "img")][:1] or columns
    require(
        len(columns) == 1,
        f"{source} needs one column of images, or one named `image`; it has {table.column_names}",
    )
    require(len(table), f"{source} has no rows")
    table = table.select_columns(columns).cast_column(columns[0], _UNDECODED)
    if columns != ["image"]:
        table = table.rename_column(columns[0], "image")
    return Photos(table, [f"row {row}" for row in range(len(table))], fingerprint)


def holds_images(feature: object) -> bool:
    """Whether a `datasets` column of type `feature` can hold encoded images."""
    if isinstance(feature, datasets.Value):
        return feature.dtype in ("binary", "large_binary")
    return isinstance(feature, datasets.Image) or (isinstance(feature, dict) and "bytes" in feature)

"""A collection of images from a folder, a list, archives, parquet files or the Hub."""

import dataclasses
import glob
import importlib.resources
import itertools
import os
from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
from PIL import Image

from toolkit import files
from toolkit.console import logger
from toolkit.data import archives, published
from toolkit.data.images import IMAGE_SUFFIXES, open_image, to_rgb, warn_of_left_out
from toolkit.data.lists import read_image_list
from toolkit.data.sampling import SkipSample
from toolkit.errors import UserError, require

# The photographs inside scikit-image's wheel; its other samples need a download.
_BUILT_IN = (
    *("astronaut.png", "brick.png", "camera.png", "chelsea.png", "clock_motion.png"),
    *("coffee.png", "coins.png", "grass.png", "gravel.png", "hubble_deep_field.jpg", "ihc.png"),
    *("moon.png", "motorcycle_left.png", "retina.jpg", "rocket.jpg"),
)
_MOST_TRIED = 100
_UNDECODED = datasets.Image(decode=False)
_CONTAINERS = (".parquet", ".zip", ".tar")


@dataclass(frozen=True)
class Photo:
    """An image that has not been decoded yet."""

    name: str
    source: str | bytes
    collection: str = ""
    """Its collection's fingerprint, so that a replaced file is not equal to the old one."""

    def open(self, at_least: int = 0) -> Image.Image:
        """Decode the image, or raise `SkipSample` if it is unreadable."""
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
    root: str = ""
    """What goes before each path in the table."""

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> Photo:
        image = self.table[index]["image"] or {"bytes": b"", "path": ""}
        source = image["bytes"] or (self.root + image["path"] if image["path"] else b"")
        if isinstance(source, str) and source.startswith(archives.IN_ZIP):
            source = archives.read_from_zip(source)
        return Photo(self.names[index], source, self.fingerprint)

    def select(self, indices: Sequence[int]) -> "Photos":
        fingerprint = files.digest(itertools.chain([self.fingerprint], indices))
        return dataclasses.replace(
            self,
            table=self.table.select(indices, keep_in_memory=True, new_fingerprint=fingerprint),
            names=[self.names[index] for index in indices],
            fingerprint=fingerprint,
        )

    def hold_out(self, share: float = 0.05, most: int = 500) -> tuple["Photos", "Photos"]:
        """Split stably into training and validation photos.

        At least one of the latter is readable.
        """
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
    """Return the photographs that come with scikit-image, which need no download."""
    folder = Path(str(importlib.resources.files("skimage") / "data"))
    return _from_files(f"{folder}/", list(_BUILT_IN))


def photos_in_memory(photos: Sequence[Photo]) -> Photos:
    """Return a collection that holds the encoded content of `photos`."""
    contents, names = [photo.content() for photo in photos], [photo.name for photo in photos]
    rows = {"image": [{"bytes": content, "path": None} for content in contents]}
    table = datasets.Dataset.from_dict(rows, datasets.Features({"image": _UNDECODED}))
    return Photos(table, names, files.digest(zip(names, map(len, contents), strict=True)))


def open_photos(source: str, cache: Path) -> Photos:
    """Open a collection of images, without decoding any.

    Args:
        source: A folder tree, one image, a list file, parquet, zip or WebDataset files, or
            `owner/dataset`. A dataset, on the Hub or cloned, may end in `[:config]:split`.
        cache: Where converted tables are kept.
    """
    dataset = published.parse_source(source)
    path = files.user_path(dataset.name)
    if path.is_dir():
        return _from_folder(dataset, path, cache)
    if path.is_file():
        if path.suffix.lower() in _CONTAINERS:
            return _from_containers(source, path.parent, [path.name], cache)
        if path.suffix.lower() in IMAGE_SUFFIXES:
            return _from_files(f"{path.absolute().parent}/", [path.name])
        return _from_list(path)
    table = published.load_from_hub(dataset, cache)
    return _from_table(source, table, files.digest([source, len(table)]))


def _from_folder(dataset: published.Source, folder: Path, cache: Path) -> Photos:
    left_out: list[str] = []
    images = files.list_files(folder, IMAGE_SUFFIXES, left_out)
    visible = (name for name in sorted(left_out) if "/." not in f"/{name}")
    containers = [name for name in visible if name.lower().endswith(_CONTAINERS)]
    is_clone = published.is_clone(folder)
    if is_clone and containers and all("/" not in name for name in images):
        images = []  # Those beside the dataset card illustrate it.
    names = images or containers
    require(names, f"the folder {dataset.name} holds no images, and no parquet, zip or tar files")
    if dataset.split or is_clone or not images:
        names = published.files_of_split(dataset, folder, names)
    if not images:
        return _from_containers(dataset.text, folder, names, cache)
    warn_of_left_out(dataset.name, left_out)
    return _from_files(f"{folder.absolute()}/", names)


def _from_list(path: Path) -> Photos:
    root, names = read_image_list(path)
    sizes = array("q", (_size(root + name) for name in names))
    if missing := [root + name for name, size in zip(names, sizes, strict=True) if size < 0]:
        require(
            len(missing) < len(names), f"none of the images in {path} exists, such as {missing[0]}"
        )
        logger.warning(f"images in {path} that do not exist: {files.count_and_name(missing)}")
    return _from_files(root, names, sizes)


def _from_files(root: str, names: list[str], sizes: Iterable[int] = ()) -> Photos:
    try:
        root.encode()
        table = _table_of_paths(names)
    except UnicodeEncodeError as error:
        raise UserError(f"the name {error.object!r} is not UTF-8; rename the file") from None
    sizes = sizes or (_size(root + name) for name in names)
    return Photos(table, names, files.digest(zip(names, sizes, strict=True)), root)


def _table_of_paths(paths: list[str]) -> datasets.Dataset:
    """Build the table in Arrow, with a fingerprint.

    `from_dict` would copy and pickle every path.
    """
    parts = [pa.nulls(len(paths), pa.binary()), pa.array(paths, pa.string())]
    column = pa.StructArray.from_arrays(parts, ["bytes", "path"])
    info = datasets.DatasetInfo(features=datasets.Features({"image": _UNDECODED}))
    return datasets.Dataset(pa.table({"image": column}), info, fingerprint="paths")


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size  # noqa: PTH116  (Path is slow by the hundred thousand.)
    except (OSError, ValueError):
        return -1


def _from_containers(source: str, folder: Path, names: list[str], cache: Path) -> Photos:
    """Open parquet, zip or tar files. Of several kinds, the first in `_CONTAINERS` is taken."""
    kind = next(kind for kind in _CONTAINERS if any(name.lower().endswith(kind) for name in names))
    paths = [folder.absolute() / name for name in names if name.lower().endswith(kind)]
    warn_of_left_out(source, [name for name in names if not name.lower().endswith(kind)])
    fingerprint = files.digest((path.name, path.stat().st_size) for path in paths)
    if kind == ".zip":
        members = {
            f"{path.relative_to(folder.absolute())}/{name}": address
            for path in paths
            for name, address in archives.images_in_zip(path).items()
        }
        require(members, f"{source} holds no images")
        return Photos(_table_of_paths(list(members.values())), list(members), fingerprint)
    if kind == ".tar":
        key = files.digest((path, path.stat().st_mtime_ns) for path in paths)
        table = archives.table_of_tars(list(map(str, paths)), cache / "datasets" / f"{key}.arrow")
        return _from_table(source, table, fingerprint)
    try:
        patterns = [glob.escape(str(path)) for path in paths]
        table = datasets.Dataset.from_parquet(patterns, cache_dir=str(cache / "datasets"))
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise UserError(f"{source} cannot be read as parquet: {error.__cause__ or error}") from None
    return _from_table(source, table, fingerprint)


def image_column(source: str, features: datasets.Features) -> str:
    """Return the column of images among `features`. An error calls the dataset `source`."""
    columns = [name for name, feature in features.items() if holds_images(feature)]
    named = [name for name in columns if name.lower() in ("image", "img")][:1]
    require(
        len(named or columns) == 1,
        f"{source} needs one column of images, or one named `image`; it has {list(features)}",
    )
    return (named or columns)[0]


def _from_table(source: str, table: datasets.Dataset, fingerprint: str) -> Photos:
    column = image_column(source, table.features)
    require(len(table), f"{source} has no rows")
    table = table.select_columns([column]).cast_column(column, _UNDECODED)
    if column != "image":
        table = table.rename_column(column, "image")
    return Photos(table, [f"row {row}" for row in range(len(table))], fingerprint)


def holds_images(feature: object) -> bool:
    """Tell whether a `datasets` column of type `feature` can hold encoded images."""
    if isinstance(feature, datasets.Value):
        return feature.dtype in ("binary", "large_binary")
    return isinstance(feature, datasets.Image) or (isinstance(feature, dict) and "bytes" in feature)

"""A collection of images from a folder, a list, archives, parquet files or the Hub."""

import dataclasses
import glob
import importlib.resources
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from toolkit import files
from toolkit.config.run_config import RunConfig
from toolkit.console import logger
from toolkit.data import archives, published
from toolkit.data.hashes import fingerprint_files, hash_bytes, hash_files, indices_to_hash, sizes_of
from toolkit.data.images import IMAGE_SUFFIXES, open_image, to_rgb, warn_of_left_out
from toolkit.data.lists import read_image_list
from toolkit.data.parts import PART_BY_WORD, Part, hold_out_groups, parts_by_folder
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
    """From relative names and content, so the collection may move."""
    sizes: np.ndarray = field(compare=False)
    """The number of bytes in each photo."""
    root: str = ""
    """The folder that `names` are in, with its slash, if the photos are files."""
    cache: Path = field(default_factory=lambda: RunConfig().cache)
    unit = "photo"

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> Photo:
        image = self.table[index]["image"] or {"bytes": b"", "path": ""}
        source = image["bytes"] or (self.root + image["path"] if image["path"] else b"")
        if isinstance(source, str) and source.startswith(archives.IN_ZIP):
            source = archives.read_from_zip(source)
        return Photo(self.names[index], source, self.fingerprint)

    def hashes(self, indices: Sequence[int]) -> np.ndarray:
        """Hash the encoded content of these photos."""
        if self.root:
            return hash_files([self.root + self.names[index] for index in indices], self.cache)
        contents = (self[index].content() if self.sizes[index] >= 0 else b"" for index in indices)
        return np.fromiter(map(hash_bytes, contents), np.uint64)

    def select(self, indices: Sequence[int]) -> "Photos":
        rows = np.array(indices, np.int64)
        fingerprint = files.digest([self.fingerprint, hash_bytes(rows.tobytes())])
        return dataclasses.replace(
            self,
            table=self.table.select(indices, keep_in_memory=True, new_fingerprint=fingerprint),
            names=[self.names[index] for index in indices],
            fingerprint=fingerprint,
            sizes=self.sizes[rows],
        )

    def hold_out(
        self, share: float = 0.05, most: int = 500, *, group_by: str | None = None
    ) -> tuple["Photos", "Photos"]:
        """Split stably into training and validation photos, one of which is readable."""
        training, validation = hold_out_groups(self.names, group_by, share, most)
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
    return _from_files(f"{folder}/", list(_BUILT_IN), RunConfig().cache)


def photos_in_memory(photos: Sequence[Photo]) -> Photos:
    """Return a collection that holds the encoded content of `photos`."""
    contents, names = [photo.content() for photo in photos], [photo.name for photo in photos]
    rows = {"image": [{"bytes": content, "path": None} for content in contents]}
    table = datasets.Dataset.from_dict(rows, datasets.Features({"image": _UNDECODED}))
    return _fingerprinted(Photos(table, names, "", np.array([*map(len, contents)], np.int64)))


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
        names = _data_files(dataset, path)
        if dataset.split or _is_published(path, names):
            names = published.files_of_split(dataset, path, names)
        return _from_folder(source, path, names, cache)
    if path.is_file():
        if path.suffix.lower() in _CONTAINERS:
            return _from_containers(source, path.parent, [path.name], cache)
        if path.suffix.lower() in IMAGE_SUFFIXES:
            return _from_files(f"{path.absolute().parent}/", [path.name], cache)
        return _from_list(path, cache)
    return _fingerprinted(_from_table(source, published.load_from_hub(dataset, cache), ""))


def open_photo_parts(
    source: str, wanted: Sequence[Part], cache: Path
) -> Iterator[tuple[Part, Photos]]:
    """Open a collection's own splits, for `split_data`: a dataset's, or its split folders.

    Args:
        source: As for `open_photos`.
        wanted: The parts to yield, in order, of those that it has. Without splits it is "train".
        cache: Where converted tables and hashes are kept.
    """
    dataset = published.parse_source(source)
    path = files.user_path(dataset.name)
    open_whole = partial(open_photos, source, cache)
    splits: dict[str, Callable[[], Photos]] = {}
    if not dataset.split and path.is_dir():
        names = _data_files(dataset, path)
        if _is_published(path, names):
            groups = published.files_by_split(dataset, path, names)
            if "train" not in groups and "" in groups:
                groups["train"] = groups.pop("")
            splits = {
                split: partial(_from_folder, source, path, members, cache)
                for split, members in groups.items()
                if members
            }
        else:
            open_whole = partial(_from_folder, source, path, names, cache)
    elif not dataset.split and not path.exists():
        prefix = ":".join(filter(None, [dataset.name, dataset.config]))
        for split in published.hub_splits(dataset, cache):
            named = source if split == "train" else f"{prefix}:{split}"
            splits[split] = partial(open_photos, named, cache)
    openers = {PART_BY_WORD[key]: splits[key] for key in reversed(splits) if key in PART_BY_WORD}
    if len(openers) < 2:
        photos = open_whole()
        parts = parts_by_folder(photos.names)
        openers = {part: partial(_part_of, photos, indices) for part, indices in parts.items()}
    elif others := [split or "files of no split" for split in splits if split not in PART_BY_WORD]:
        logger.warning(f"left out of {source}, beside its usual splits: {', '.join(others)}")
    return ((part, openers[part]()) for part in wanted if part in openers)


def _part_of(photos: Photos, indices: Sequence[int]) -> Photos:
    return photos if len(indices) == len(photos) else photos.select(indices)


def _is_published(folder: Path, names: list[str]) -> bool:
    return published.is_clone(folder) or names[0].lower().endswith(_CONTAINERS)


def _data_files(dataset: published.Source, folder: Path) -> list[str]:
    """List a folder's images, or else its parquet, zip and tar files."""
    left_out: list[str] = []
    images = files.list_files(folder, IMAGE_SUFFIXES, left_out)
    visible = (name for name in sorted(left_out) if "/." not in f"/{name}")
    containers = [name for name in visible if name.lower().endswith(_CONTAINERS)]
    if published.is_clone(folder) and containers and all("/" not in name for name in images):
        images = []  # Those beside the dataset card illustrate it.
    names = images or containers
    require(names, f"the folder {dataset.name} holds no images, and no parquet, zip or tar files")
    if images:
        warn_of_left_out(dataset.name, left_out)
    return names


def _from_folder(source: str, folder: Path, names: list[str], cache: Path) -> Photos:
    if names[0].lower().endswith(_CONTAINERS):
        return _from_containers(source, folder, names, cache)
    return _from_files(f"{folder.absolute()}/", names, cache)


def _from_list(path: Path, cache: Path) -> Photos:
    root, names = read_image_list(path)
    photos = _from_files(root, names, cache)
    if missing := [root + names[index] for index in np.flatnonzero(photos.sizes < 0)]:
        require(
            len(missing) < len(names), f"none of the images in {path} exists, such as {missing[0]}"
        )
        logger.warning(f"images in {path} that do not exist: {files.count_and_name(missing)}")
    return photos


def _from_files(root: str, names: list[str], cache: Path) -> Photos:
    try:
        root.encode()
        table = _table_of_paths(names)
    except UnicodeEncodeError as error:
        raise UserError(f"the name {error.object!r} is not UTF-8; rename the file") from None
    return _fingerprinted(Photos(table, names, "", sizes_of(names, root), root, cache))


def _fingerprinted(photos: Photos) -> Photos:
    listing = "\0".join(photos.names).encode() + photos.sizes.tobytes()
    hashes = photos.hashes(indices_to_hash(photos.sizes))
    return dataclasses.replace(photos, fingerprint=files.digest([hash_bytes(listing), *hashes]))


def _table_of_paths(paths: list[str]) -> datasets.Dataset:
    """Build the table in Arrow, with a fingerprint.

    `from_dict` would copy and pickle every path.
    """
    parts = [pa.nulls(len(paths), pa.binary()), pa.array(paths, pa.string())]
    column = pa.StructArray.from_arrays(parts, ["bytes", "path"])
    info = datasets.DatasetInfo(features=datasets.Features({"image": _UNDECODED}))
    return datasets.Dataset(pa.table({"image": column}), info, fingerprint="paths")


def _from_containers(source: str, folder: Path, names: list[str], cache: Path) -> Photos:
    """Open parquet, zip or tar files. Of several kinds, the first in `_CONTAINERS` is taken."""
    kind = next(kind for kind in _CONTAINERS if any(name.lower().endswith(kind) for name in names))
    paths = [folder.absolute() / name for name in names if name.lower().endswith(kind)]
    warn_of_left_out(source, [name for name in names if not name.lower().endswith(kind)])
    fingerprint = fingerprint_files(paths, cache)
    converted = cache / "datasets" / files.digest(map(files.version, paths))
    if kind == ".zip":
        members = {
            f"{path.relative_to(folder.absolute())}/{name}": member
            for path in paths
            for name, member in archives.images_in_zip(path).items()
        }
        require(members, f"{source} holds no images")
        addresses, sizes = zip(*members.values(), strict=True)
        return Photos(_table_of_paths([*addresses]), [*members], fingerprint, np.array(sizes))
    if kind == ".tar":
        table = archives.table_of_tars(list(map(str, paths)), converted / "images.arrow")
        return _from_table(source, table, fingerprint)
    try:
        patterns = [glob.escape(str(path)) for path in paths]
        table = datasets.Dataset.from_parquet(patterns, cache_dir=str(converted))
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
    images = table.data.column("image")
    sizes = pc.binary_length(pc.struct_field(images, "bytes")).fill_null(0).to_numpy().astype(int)
    photos = Photos(table, [f"row {row}" for row in range(len(table))], fingerprint, sizes)
    for row in np.flatnonzero(sizes == 0).tolist():  # Such a row may name a file.
        content = photos[row].source
        sizes[row] = len(content) if isinstance(content, bytes) else files.version(content).size
    return photos


def holds_images(feature: object) -> bool:
    """Tell whether a `datasets` column of type `feature` can hold encoded images."""
    if isinstance(feature, datasets.Value):
        return feature.dtype in ("binary", "large_binary")
    return isinstance(feature, datasets.Image) or (isinstance(feature, dict) and "bytes" in feature)

"""Images inside zip files and WebDataset shards."""

import itertools
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import datasets
import pyarrow as pa
from datasets.utils.file_utils import xopen

from toolkit import files
from toolkit.data.images import IMAGE_SUFFIXES, warn_of_left_out
from toolkit.errors import UserError

# How `datasets` writes the address of a file in a zip: `zip://MEMBER::ARCHIVE`.
IN_ZIP = "zip://"
_KEY_AND_FIELD = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)")
_ROWS_PER_BATCH = 100


def images_in_zip(path: Path) -> dict[str, tuple[str, int]]:
    """Return the address and size of each image, by sorted name. Other files get a warning."""
    try:
        members = _open_zip(files.version(path), os.getpid()).infolist()
    except (zipfile.BadZipFile, OSError) as error:
        raise UserError(f"{path} cannot be read as a zip file: {error}") from None
    sizes = {member.filename: member.file_size for member in members}
    names = [name for name in sorted(sizes) if not re.search(r"(^|/)(\.|__MACOSX)|/$", name)]
    images = {name: (f"{IN_ZIP}{name}::{path}", sizes[name]) for name in names if _is_image(name)}
    warn_of_left_out(path, [name for name in names if name not in images])
    return images


def read_from_zip(address: str) -> bytes:
    """Return the content of a file in a zip.

    It is empty, and so no image, if the file is damaged.
    """
    member, _, archive = address.removeprefix(IN_ZIP).partition("::")
    if not Path(archive).is_file():
        with xopen(address, "rb") as file:
            return file.read()
    try:
        return _open_zip(files.version(archive), os.getpid()).read(member)
    except (zipfile.BadZipFile, zlib.error, KeyError, RuntimeError):
        return b""


@lru_cache(maxsize=64)
def _open_zip(file: files.Version, process: int) -> zipfile.ZipFile:
    """Open a zip once in each process.

    Its index is long and a fork would share its file position.
    """
    return zipfile.ZipFile(file.path)


def _is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def samples_in_tar(address: str) -> Iterator[dict[str, bytes]]:
    """Yield each WebDataset sample's images by field: `0001.jpg` is the `jpg` of `0001`.

    `datasets` takes the fields from the first samples, and so would lose a later kind of image.
    """
    is_local = Path(address).is_file()
    with (
        Path(address).open("rb") if is_local else xopen(address, "rb") as file,
        tarfile.open(fileobj=file, mode="r|*") as archive,
    ):
        named = (
            (match[1], match[2], member)
            for member in archive
            if member.isfile()
            and not member.name.rpartition("/")[2].startswith((".", "__"))
            and (match := _KEY_AND_FIELD.fullmatch(member.name))
        )
        for _, parts in itertools.groupby(named, key=lambda part: part[0]):
            yield {
                field: content.read()
                for _, field, member in parts
                if (_is_image(f".{field}") or field in ("image", "img"))
                and (content := archive.extractfile(member))
            }


def main_image(sample: dict[str, bytes]) -> bytes:
    """Choose a sample's image, preferring `jpg` to `mask.png`.

    The result is empty if it has none.
    """
    return sample[min(sample, key=lambda field: "." in field)] if sample else b""


def table_of_tars(addresses: Sequence[str], cached: Path) -> datasets.Dataset:
    """Return the main image of every sample, as a table that is kept in the file `cached`."""
    if not cached.is_file():
        schema = datasets.Features({"image": datasets.Image(decode=False)}).arrow_schema
        with files.atomic(cached) as partial, pa.ipc.new_stream(str(partial), schema) as writer:
            for address in addresses:
                images = ({"bytes": main_image(sample)} for sample in samples_in_tar(address))
                try:
                    while batch := list(itertools.islice(images, _ROWS_PER_BATCH)):
                        writer.write_table(pa.table({"image": batch}, schema))
                except (tarfile.TarError, EOFError) as error:
                    raise UserError(f"{address} cannot be read as a tar file: {error}") from None
    return datasets.Dataset.from_file(str(cached))

"""Listing, reading and safely writing files."""

import glob
import hashlib
import heapq
import json
import os
import re
import uuid
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from toolkit.console import logger
from toolkit.errors import NO_ROOM, UserError, require, require_no_dangling_link

MAX_TEXT_BYTES = 1 << 30
# What file managers and version control leave in a folder, and nobody means as data.
_CLUTTER = ("._", ".DS_Store", ".git", ".cache", ".partial-", "__MACOSX", "Thumbs.db")
_MOST_NAMED = 5


def user_path(text: str | Path) -> Path:
    """Return the path that a user typed. `~` is their home, and `~old photos` is just a name."""
    return Path(os.path.expanduser(text))  # noqa: PTH111  (Path's raises on an unknown user.)


def matching(pattern: str | Path) -> list[Path]:
    """Return the sorted paths that a user's path or glob stands for.

    Leading folders that exist are taken as they are spelled, as in `set [2024]/*.tar`.
    """
    path = user_path(pattern)
    root = next(place for place in (path, *path.parents) if os.path.lexists(place))
    require_no_dangling_link(root)
    if root == path:
        return [path]
    return [root / name for name in sorted(glob.glob(str(path.relative_to(root)), root_dir=root))]  # noqa: PTH207


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """Read a text file that a user saved: UTF-8, with or without a BOM, and with any line ending.

    Args:
        path: The file. Any problem with it is a `UserError` that names it.
        limit: The most bytes that it may have.
    """
    try:
        require(path.stat().st_size <= limit, f"{path} is over the limit of {limit >> 20} MiB")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        require_no_dangling_link(path)
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def read_json(path: Path) -> Any:
    """Read a JSON file, decoded as `read_text` does."""
    try:
        return json.loads(read_text(path))
    except RecursionError:
        raise UserError(f"{path} is nested too deeply") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


class Version(NamedTuple):
    """A cache key for what is derived from a file. It changes when the file does."""

    path: str
    size: int = -1
    modified: int = 0
    changed: int = 0
    """Unlike `modified`, this moves when a file is renamed, or replaced by `cp -p`."""


def version(path: str | Path) -> Version:
    """Return the `Version` of a file, which may be missing."""
    name = os.path.abspath(path)  # noqa: PTH100  (Path is slow by the hundred thousand.)
    try:
        stat = os.stat(name)  # noqa: PTH116
    except (OSError, ValueError):
        return Version(name)
    return Version(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def sync(path: Path) -> None:
    """Force a file, or a folder's list of names, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_not_cut_short(path: Path) -> None:
    """Raise `OSError` if the file just written at `path` has no room for one more byte.

    Some libraries, Pillow's JPEG writer among them, ignore a short write and report success.
    """
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        file.write(b"\0")
        file.truncate(size)


@contextmanager
def atomic(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary name to write to. `path` gets all of the content or none of it.

    A full disk raises an `OSError` that names `path`, whatever the writer made of it.

    Args:
        path: The file to make or replace. Its folder is made if need be.
        durable: Force the content onto the disk first. A cache can do without.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # It ends like `path`, since writers choose a format by that, and is short enough to be a name.
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name[-50:]}")
    try:
        try:
            yield partial
        except Exception:
            if partial.is_file():
                check_not_cut_short(partial)
            raise
        if partial.is_file():
            check_not_cut_short(partial)
        if durable:
            sync(partial)
        partial.replace(path)
    except OSError as error:
        if error.errno in NO_ROOM or str(error.filename) == str(partial):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        with suppress(OSError):
            partial.unlink()


def require_replaceable(path: Path, overwrite: bool) -> None:
    """Refuse to write a result over an existing file, unless the user has asked for that."""
    require_no_dangling_link(path)
    require(overwrite or not path.exists(), f"{path} exists; add --overwrite to replace it")


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    """Write `value` to `path` atomically, as JSON."""
    write_text(path, json.dumps(value, indent=1) + "\n")


def list_files(
    root: Path, suffixes: Collection[str], left_out: list[str] | None = None
) -> list[str]:
    """List a tree's files by their sorted relative names.

    Hidden ones are left out, and links are followed.

    A folder that cannot be read gets a warning.

    Args:
        root: The tree.
        suffixes: The endings to keep, in lower case. Names match in any letter case.
        left_out: Receives the names of the other files, and of the hidden folders.
    """
    names: list[str] = []
    unreadable: list[OSError] = []
    visited = set()
    endings = tuple(suffixes)
    for folder, folders, files in os.walk(root, onerror=unreadable.append, followlinks=True):
        real = os.path.realpath(folder)
        if real in visited:
            folders.clear()
            continue
        visited.add(real)
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(root).parts)
        skipped = [f"{name}/" for name in folders if name.startswith((".", "__MACOSX"))]
        folders[:] = sorted(name for name in folders if f"{name}/" not in skipped)
        for name in files:
            if name.lower().endswith(endings) and not name.startswith("."):
                names.append(prefix + name)
            elif left_out is not None:
                skipped.append(name)
        if left_out is not None:
            left_out += (prefix + name for name in skipped if not name.startswith(_CLUTTER))
    if refused := [error.filename for error in unreadable if isinstance(error, PermissionError)]:
        logger.warning(f"left out, as folders that you may not read: {count_and_name(refused)}")
    return sorted(names)


def count_and_name(names: Sequence[str]) -> str:
    """Count `names` for a message, and show the first few, with one of each suffix."""
    of_each_suffix = {name.rpartition(".")[2].lower(): name for name in reversed(names)}
    examples = [*sorted(of_each_suffix.values()), *names[:_MOST_NAMED]]
    shown = list(dict.fromkeys(examples))[:_MOST_NAMED]
    return f"{len(names):,} ({', '.join(shown)}{', ...' * (len(names) > len(shown))})"


def digest(parts: Iterable[object]) -> str:
    """Return a short hash of the text of `parts`, for a data fingerprint or a cache key."""
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(f"{part}\0".encode(errors="surrogateescape"))
    return hashed.hexdigest()[:20]


def is_hub_id(name: str) -> bool:
    """Tell whether `name`, a path that does not exist, reads as `owner/name` and not as a typo."""
    owner = Path(name.partition("/")[0])
    is_file_name = name.lower().endswith((".pth", ".pt", ".ckpt", ".safetensors", ".txt"))
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not (owner.exists() or is_file_name)


def hold_out(names: list[str], share: float, most: int) -> tuple[list[int], list[int]]:
    """Split indices into (training, validation) by each name's hash, whatever the seed or order.

    Args:
        names: The samples' names.
        share: The share to validate on; at least one sample.
        most: The most samples to validate on.
    """
    require(len(names) > 1, "one sample cannot be split for validation: add more, or --val_data")
    count = min(max(round(len(names) * share), 1), most)
    held = set(heapq.nsmallest(count, range(len(names)), key=lambda index: digest([names[index]])))
    return [index for index in range(len(names)) if index not in held], sorted(held)

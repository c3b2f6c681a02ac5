"""Listing, reading and safely writing files."""

import hashlib
import heapq
import json
import os
import re
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from toolkit.errors import UserError, require

MAX_TEXT_BYTES = 1 << 30


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """A text file that a user saved: UTF-8, with or without a BOM, and any line ending.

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
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def read_json(path: Path) -> Any:
    """The JSON at `path`, read as `read_text` reads it."""
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


def sync(path: Path) -> None:
    """Force a file, or a folder's list of names, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary name to write to. `path` gets all of the content or none of it.

    Args:
        path: The file to make or replace. Its folder is made if need be.
        durable: Force the content onto the disk first. A cache can do without.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
        if durable:
            sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    """Write `value` to `path` atomically, as JSON."""
    write_text(path, json.dumps(value, indent=1) + "\n")


def list_files(root: Path, suffixes: Collection[str]) -> list[str]:
    """Sorted relative names of a tree's files. Hidden ones are left out, and links are followed.

    Args:
        root: The tree.
        suffixes: The endings to keep, in lower case. Names match in any letter case.
    """
    names: list[str] = []
    visited = set()
    endings = tuple(suffixes)
    for folder, folders, files in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        if real in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(root).parts)
        names += (
            prefix + name
            for name in files
            if name.lower().endswith(endings) and not name.startswith(".")
        )
    return sorted(names)


def digest(parts: Iterable[object]) -> str:
    """A short hash of the text of `parts`: a data fingerprint, or a cache key."""
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(f"{part}\0".encode(errors="surrogateescape"))
    return hashed.hexdigest()[:20]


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


def is_hub_id(name: str) -> bool:
    """Whether `name`, a path that does not exist, reads as `owner/name` and not as a typo."""
    owner = Path(name.partition("/")[0])
    is_file_name = name.lower().endswith((".pth", ".pt", ".ckpt", ".safetensors", ".txt"))
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not (owner.exists() or is_file_name)

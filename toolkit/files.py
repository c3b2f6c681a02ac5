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
    """A text file that a user saved: UTF-8, with or without a BOM, and any line ending."""
    try:
        require(path.stat().st_size <= limit, f"{path} is over the limit of {limit >> 20} MiB")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def read_json(path: Path) -> Any:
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
    """Yield a temporary name to write to. `path` gets all of the content or none of it."""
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
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def list_files(root: Path, suffixes: Collection[str]) -> list[str]:
    """Sorted relative names of a tree's files with these suffixes, in any letter case.

    Hidden files and folders are left out. Links are followed, each folder once.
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
    """A short name for a sequence of values: a data fingerprint, or a cache key."""
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(f"{part}\0".encode(errors="surrogateescape"))
    return hashed.hexdigest()[:20]


def hold_out(names: list[str], share: float, most: int) -> tuple[list[int], list[int]]:
    """Split indices into (training, validation) by each name's hash, whatever the seed or order."""
    require(len(names) > 1, "one sample cannot be split for validation: add more, or --val_data")
    count = min(max(round(len(names) * share), 1), most)
    held = set(heapq.nsmallest(count, range(len(names)), key=lambda index: digest([names[index]])))
    return [index for index in range(len(names)) if index not in held], sorted(held)


def is_hub_id(name: str) -> bool:
    """Whether a path that does not exist reads as `owner/name` rather than as a mistyped path."""
    owner = Path(name.partition("/")[0])
    is_file_name = name.lower().endswith((".pth", ".pt", ".ckpt", ".safetensors", ".txt"))
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not (owner.exists() or is_file_name)

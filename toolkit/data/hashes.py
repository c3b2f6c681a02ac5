"""Hashes of the content of files. They are cached, so that a second launch reads none."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
import xxhash
from tqdm import tqdm

from toolkit import files
from toolkit.console import is_main_process

_MAX_HASHED_FILES, _MAX_HASHED_BYTES = 100_000, 16 << 30
_SAMPLED_FILES, _SAMPLED_BYTES = 1000, 4 << 30
_CHUNK_BYTES = 1 << 20
# Some file systems keep times so coarsely that a second write this soon would not show.
_SETTLED_NANOSECONDS = 2 * 10**9


def hash_bytes(content: bytes) -> int:
    """Hash `content` to 64 bits. Nothing gives 0, which stands for no sample."""
    return xxhash.xxh3_64_intdigest(content) if content else 0


def hash_files(paths: Sequence[str | Path], cache: Path) -> np.ndarray:
    """Return `hash_bytes` of each file, or 0 for one that cannot be read.

    Args:
        paths: The files.
        cache: Where the result is kept, until the size or time of a file changes.
    """
    versions = [files.version(path) for path in paths]
    kept = cache / "hashes" / f"{files.digest(versions)}.npy"
    with suppress(OSError, ValueError, EOFError):
        return np.load(kept)
    is_settled = all(time.time_ns() - one.changed > _SETTLED_NANOSECONDS for one in versions)
    hash_file = _hash_file if is_settled else _hash_file.__wrapped__
    progress = tqdm(versions, "hashing", unit="file", delay=2, disable=not is_main_process())
    hashes = np.fromiter(map(hash_file, progress), np.uint64, len(versions))
    if is_settled and versions:
        with suppress(OSError), files.atomic(kept, durable=False) as partial:
            np.save(partial, hashes)
    return hashes


@lru_cache(_MAX_HASHED_FILES)
def _hash_file(version: files.Version) -> int:
    hashed = xxhash.xxh3_64()
    with suppress(OSError):
        if version.size > 0:
            with open(version.path, "rb", buffering=0) as file:  # noqa: PTH123  (Path is slow.)
                while chunk := file.read(_CHUNK_BYTES):
                    hashed.update(chunk)
            return hashed.intdigest()
    return 0


def hash_groups(groups: Sequence[Sequence[str | Path]], cache: Path) -> np.ndarray:
    """Return one hash for each group of files, whatever their names and order.

    Args:
        groups: The files of each sample, such as the slices of a scan.
        cache: As for `hash_files`.
    """
    hashes = np.zeros(len(groups), np.uint64)
    owners = [index for index, group in enumerate(groups) for _ in group]
    np.add.at(hashes, owners, hash_files([path for group in groups for path in group], cache))
    return hashes


def sizes_of(paths: Sequence[str | Path], root: str = "") -> np.ndarray:
    """Return the size of each file, or -1 for one that is missing. `root` goes before each path."""

    def size(path: str | Path) -> int:
        try:
            return os.stat(f"{root}{path}").st_size  # noqa: PTH116  (Path is slow.)
        except (OSError, ValueError):
            return -1

    return np.fromiter(map(size, paths), np.int64, len(paths))


def indices_to_hash(sizes: np.ndarray) -> list[int]:
    """Choose all the files of these sizes or, past the limits, a seeded sample of them."""
    if len(sizes) <= _MAX_HASHED_FILES and sizes.sum() <= _MAX_HASHED_BYTES:
        return list(range(len(sizes)))
    # NumPy keeps `RandomState`'s numbers the same in every version.
    chosen = np.random.RandomState(0).permutation(len(sizes))[:_SAMPLED_FILES]
    return sorted(chosen[sizes[chosen].cumsum() - sizes[chosen] < _SAMPLED_BYTES].tolist())


def fingerprint_files(paths: Sequence[str | Path], cache: Path) -> str:
    """Hash the sizes and the content of files, in their order, wherever they lie.

    Args:
        paths: The files. Past 100,000 of them or 16 GiB, only a seeded sample is read.
        cache: As for `hash_files`.
    """
    sizes = sizes_of(paths)
    hashes = hash_files([paths[index] for index in indices_to_hash(sizes)], cache)
    return files.digest([hash_bytes(sizes.tobytes()), *hashes])

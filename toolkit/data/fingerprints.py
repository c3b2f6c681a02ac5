"""Short hashes of data, by which a resume notices that it has changed."""

import dataclasses
import hashlib
import itertools
import os
import random
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from toolkit import files
from toolkit.config.run_config import RunConfig
from toolkit.data.hashes import fingerprint_files
from toolkit.data.sampling import preserved_globals, seed_globals
from toolkit.errors import require

_STREAMED_ROWS, _MAX_ROWS, _MAX_ROW_BYTES = 32, 10_000, 64 << 20
# Hashing a lone number takes about as long as hashing this many bytes of an array.
_BYTES_PER_VALUE = 256
_HASHED_WHOLE = (str, bytes, list, tuple, set, np.ndarray, torch.Tensor)


def fingerprint(*sources: Any, cache: str | Path = RunConfig.cache_dir) -> str:
    """Hash `sources`, for `Run(config, data={"data": fingerprint(...)})`.

    It does not depend on where the data lies:

    - A file or folder: every name, size and byte. Past 100,000 files or 16 GiB, a sample is read.
    - A dataset with `len` and indexing: its length, and a sample of 10,000 rows or 64 MiB.
    - A streamed dataset: its first 32 rows.
    - Arrays, tensors, lists, dicts, numbers and other text: all of the content.

    Args:
        *sources: Any of the above. Text that names an existing path stands for its content.
        cache: Where files' hashes are kept, until their sizes or times change.
    """
    with preserved_globals():
        seed_globals(0, "fingerprint")  # A dataset may augment its rows.
        return content_digest([_summary(source, files.user_path(cache)) for source in sources])


def content_digest(value: Any) -> str:
    """Hash all of `value`, which may hold containers, tensors, arrays, images and scalars."""
    return files.digest(_tokens(value))


def _summary(source: Any, cache: Path) -> Any:
    is_path = isinstance(source, str) and source and os.path.exists(os.path.expanduser(source))  # noqa: PTH110, PTH111
    if is_path or isinstance(source, Path):
        return _of_files(files.user_path(source), cache)
    if isinstance(source, Mapping):
        return {key: _summary(value, cache) for key, value in source.items()}
    if isinstance(source, _HASHED_WHOLE) or not isinstance(source, Sized | Iterable):
        return source
    if isinstance(source, Sized) and hasattr(source, "__getitem__"):
        return len(source), getattr(source, "fingerprint", None) or list(_of_rows(source))
    return list(itertools.islice(source, _STREAMED_ROWS))  # type: ignore[arg-type]


def _of_rows(dataset: Any) -> Iterator[str]:
    count, size = len(dataset), 0
    for index in random.Random(0).sample(range(count), min(count, _MAX_ROWS)):
        yield content_digest(row := dataset[index])
        for value in tree_leaves(row):
            array = np.asarray(value) if hasattr(value, "__array_interface__") else value
            is_text = isinstance(value, str | bytes)
            size += _BYTES_PER_VALUE + (len(value) if is_text else getattr(array, "nbytes", 0))
        if size > _MAX_ROW_BYTES:
            return


def _of_files(root: Path, cache: Path) -> Any:
    require(root.exists(), f"{root} does not exist")
    names = files.list_files(root, [""]) if root.is_dir() else []
    paths = [f"{root}/{name}" for name in names] if root.is_dir() else [str(root)]
    return files.digest(names), fingerprint_files(paths, cache)


def _tokens(value: Any) -> Iterator[object]:
    if isinstance(value, torch.Tensor):
        yield value.dtype, value.shape
        value = value.detach().to_dense().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
    if isinstance(value, bytes):
        value = np.frombuffer(value, np.uint8)
    if hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        yield array.dtype, array.shape
        if array.dtype.hasobject:
            yield from _tokens(array.tolist())
        else:
            yield hashlib.sha256(array.tobytes()).hexdigest()
    elif isinstance(value, Mapping):
        yield from _tokens(list(value.items()))
    elif isinstance(value, set | frozenset):
        yield sorted(map(content_digest, value))
    elif isinstance(value, list | tuple | deque):
        yield len(value)
        for item in value:
            yield from _tokens(item)
    elif dataclasses.is_dataclass(value):
        yield from _tokens([getattr(value, field.name) for field in dataclasses.fields(value)])
    else:
        # An object's address differs from launch to launch.
        yield re.sub(r" at 0x\w+>", ">", repr(value))

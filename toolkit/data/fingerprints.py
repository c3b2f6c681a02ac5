"""Short hashes of data, by which a resume notices that it has changed."""

import dataclasses
import hashlib
import itertools
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

import numpy as np
import torch

from toolkit import files
from toolkit.data.sampling import preserved_globals, seed_globals
from toolkit.errors import require

_SAMPLED_ITEMS = 32
_SAMPLED_BYTES = 1 << 16
_HASHED_WHOLE = (str, bytes, list, tuple, set, np.ndarray, torch.Tensor)


def fingerprint(*sources: Any) -> str:
    """Hash `sources`, for `Run(config, data={"data": fingerprint(...)})`.

    It does not depend on where the data lies, and reads little of it:

    - A file or folder: every name and size, and both ends of 32 files.
    - A dataset with `len` and indexing: its length and 32 rows. A streamed one: its first 32.
    - Arrays, tensors, lists, dicts, numbers and other text: all of the content.

    Args:
        *sources: Any of the above. Text that names an existing path stands for its content.
    """
    with preserved_globals():
        seed_globals(0, "fingerprint")  # A dataset may augment its rows.
        return content_digest([_summary(source) for source in sources])


def content_digest(value: Any) -> str:
    """Hash all of `value`, which may hold containers, tensors, arrays, images and scalars."""
    return files.digest(_tokens(value))


def _summary(source: Any) -> Any:
    is_path = isinstance(source, str) and source and os.path.exists(os.path.expanduser(source))  # noqa: PTH110, PTH111
    if is_path or isinstance(source, Path):
        return _of_files(Path(os.path.expanduser(source)))  # noqa: PTH111
    if isinstance(source, Mapping):
        return {key: _summary(value) for key, value in source.items()}
    if isinstance(source, _HASHED_WHOLE) or not isinstance(source, Sized | Iterable):
        return source
    if isinstance(source, Sized) and hasattr(source, "__getitem__"):
        return len(source), [source[index] for index in _spread(len(source))]
    return list(itertools.islice(source, _SAMPLED_ITEMS))  # type: ignore[arg-type]


def _spread(count: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, _SAMPLED_ITEMS)).astype(int).tolist()


def _of_files(root: Path) -> Any:
    require(root.exists(), f"{root} does not exist")
    names = files.list_files(root, [""]) if root.is_dir() else [""]
    sizes = {name: (root / name).stat().st_size for name in names if (root / name).is_file()}
    names, ends = list(sizes), []
    for name in (names[index] for index in _spread(len(names))):
        with (root / name).open("rb") as file:
            ends.append(file.read(_SAMPLED_BYTES))
            file.seek(max(sizes[name] - _SAMPLED_BYTES, 0))
            ends.append(file.read())
    return sizes, ends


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

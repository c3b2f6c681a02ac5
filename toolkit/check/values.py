"""Any value of a loop as named leaves, and each leaf as a summary that is small enough to keep."""

import dataclasses
import random
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch

# A prime, so that a tensor's rows do not line up with the sketch's.
_SKETCH_SIZE = 251


class Summary(NamedTuple):
    checksum: int
    """Equal for equal bits."""
    sketch: np.ndarray
    """A count sketch (Charikar, Chen and Farach-Colton, 2002), which nearly keeps the distance
    between two arrays. A small array is its own sketch, and text has an empty one."""
    size: int


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The arrays, numbers and text inside `value`, each under its dotted name."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {
            field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)
        }
    elif isinstance(value, np.random.Generator):
        value = value.bit_generator.state
    elif isinstance(value, np.random.RandomState | torch.Generator):
        value = value.get_state()
    elif isinstance(value, random.Random):
        value = value.getstate()

    if isinstance(value, str | bytes | Number | np.ndarray | torch.Tensor):
        yield name, value
    elif hasattr(value, "__array_interface__"):  # An image.
        yield name, np.asarray(value)
    elif isinstance(value, Sequence) and all(isinstance(item, Number) for item in value):
        yield name, np.array(value, float)
    elif isinstance(value, Mapping | Sequence):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, f"{name}.{key}" if name else str(key))


def summarise(leaf: Any) -> Summary:
    array = _as_array(leaf).ravel()
    if array.dtype.kind not in "biuf":
        return Summary(zlib.crc32(repr(array.tolist()).encode()), np.empty(0), array.size)
    checksum = zlib.crc32(array.view(np.uint8).data)
    numbers = array if array.dtype.kind == "f" else array.astype(float)
    whole = array.size - array.size % _SKETCH_SIZE
    with np.errstate(all="ignore"):
        rows = numbers[:whole].reshape(-1, _SKETCH_SIZE)
        sketch = (_signs(len(rows)) @ rows).astype(float)
        sketch[: array.size - whole] += numbers[whole:]
    return Summary(checksum, np.nan_to_num(sketch[: array.size], posinf=0, neginf=0), array.size)


def _as_array(leaf: Any) -> np.ndarray:
    if not torch.is_tensor(leaf):
        return np.asarray(leaf)
    tensor = leaf.detach().to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return (tensor.float() if is_narrow else tensor).numpy()


@cache
def _signs(count: int) -> np.ndarray:
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), count)

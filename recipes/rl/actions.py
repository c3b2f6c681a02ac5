"""Composite actions: `MultiDiscrete`, `MultiBinary`, and `Tuple`s and `Dict`s of any actions.

The policy sees one as a single vector: a one-hot code for each discrete choice, and then all the
continuous values. A label has the same layout, with probabilities in place of the codes.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

DType = Literal[
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "float32", "float64",
]  # fmt: skip


@dataclass
class ActionPart:
    """One array in a composite action."""

    path: list[str] = field(default_factory=list)
    """The keys that lead to it."""
    containers: list[Literal["dict", "tuple"]] = field(default_factory=list)
    """What each of those keys looks into."""
    shape: list[int] = field(default_factory=list)
    dtype: DType = "int64"
    sizes: list[int] = field(default_factory=list)
    """How many options each element has. A `Box` has none."""
    starts: list[int] = field(default_factory=list)
    """The lowest option of each."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def find(nested: Any, path: Sequence[str]) -> Any:
    """The part of a nested observation, action or mask that `path` leads to."""
    for key in path:
        nested = nested[key if isinstance(nested, Mapping) else int(key)]
    return nested


def as_dtype(values: np.ndarray, shape: Sequence[int], dtype: DType) -> np.ndarray:
    """Flat `[..., size]` values as `[..., *shape]`, rounded if `dtype` holds whole numbers."""
    values = values if dtype.startswith("float") else values.round()
    return values.astype(dtype).reshape((*values.shape[:-1], *shape))


def decode(parts: Sequence[ActionPart], codes: np.ndarray, values: np.ndarray) -> Any:
    """The environment's action, or a batch of them, from the two halves of the policy's vector."""
    leaves = []
    for part in parts:
        if part.sizes:
            *groups, codes = np.split(codes, np.cumsum(part.sizes), -1)
            flat = np.stack([group.argmax(-1) for group in groups], -1) + part.starts
        else:
            flat, values = np.split(values, [part.size], -1)
        leaf = as_dtype(flat, part.shape, part.dtype)
        leaves.append((part, leaf.item() if part.sizes and not leaf.ndim else leaf))
    return _nest(leaves, depth=0)


def _nest(leaves: list[tuple[ActionPart, Any]], depth: int) -> Any:
    first, value = leaves[0]
    if depth == len(first.path):
        return value
    children = {
        key: _nest([leaf for leaf in leaves if leaf[0].path[depth] == key], depth + 1)
        for key in dict.fromkeys(part.path[depth] for part, _ in leaves)
    }
    return children if first.containers[depth] == "dict" else tuple(children.values())


def flatten(parts: Sequence[ActionPart], action: Any) -> np.ndarray:
    """An environment's action as a flat list of its numbers, part after part."""
    arrays = [np.asarray(find(action, part.path), float).reshape(part.size) for part in parts]
    return np.concatenate(arrays)


def encode(parts: Sequence[ActionPart], flat: np.ndarray) -> np.ndarray:
    """The policy's vectors for flattened actions. Raises `ValueError` for an unknown option."""
    codes, values = [], []
    for part in parts:
        elements, flat = np.split(flat, [part.size], -1)
        if not part.sizes:
            values.append(elements)
        for index, (size, start) in enumerate(zip(part.sizes, part.starts, strict=True)):
            codes.append(elements[..., index, None] == start + np.arange(size))
    if not all(code.any(-1).all() for code in codes):
        raise ValueError("not one of the options")
    return np.concatenate([*codes, *values], -1, dtype=np.float32)


def flatten_mask(parts: Sequence[ActionPart], mask: Any) -> np.ndarray:
    """A flag for each option of each choice, from such a list or from masks nested as the parts."""
    if isinstance(mask, Mapping | tuple) and parts[0].path:
        mask = [find(mask, part.path) for part in parts if part.sizes]
    return _all_flags(mask)


def _all_flags(mask: Any) -> np.ndarray:
    if isinstance(mask, list | tuple):
        return np.concatenate([_all_flags(piece) for piece in mask])
    return np.ravel(mask).astype(bool)

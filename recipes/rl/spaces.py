"""What a policy sees and does, in a form that is saved with it and needs no environment.

A composite action is a `MultiDiscrete`, a `MultiBinary`, or a `Tuple` or `Dict` of any actions.
The policy sees one as a single vector: a one-hot code for each discrete choice, and then all the
continuous values. A label has the same layout, with probabilities in place of the codes.
"""

import functools
import itertools
import math
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import cv2
import numpy as np

MASK = "action_mask"
TEXT_BUCKETS = 512
MISFITS = (LookupError, TypeError, ValueError, OverflowError, RuntimeError, cv2.error)
"""The errors that reading a value of the wrong type, shape or nesting raises."""

DType = Literal[
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "float32", "float64",
]  # fmt: skip

Observation = dict[str, Any]
"""One environment's inputs by name. They are arrays, except that text is still a string."""
Observations = dict[str, np.ndarray]
"""Several environments' inputs, stacked."""


class EnvError(Exception):
    """A broken contract of an environment. The message completes "the environment NAME ..."."""


@dataclass
class Input:
    """One part of an observation, or what the policy is told about its last step."""

    kind: Literal["vector", "codes", "pixels", "text", "last_action", "last_reward"] = "vector"
    path: list[str] = field(default_factory=list)
    """The keys that lead to it in a nested observation."""
    shape: list[int] = field(default_factory=list)
    """Its shape for the network. Pixels are `[height, width, channels]`, after any frames."""
    sizes: list[int] = field(default_factory=list)
    """The number of codes for each place on the last axis."""
    starts: list[int] = field(default_factory=list)
    """The lowest code for each of those places."""
    channels_first: bool = False

    @property
    def dtype(self) -> type:
        if self.kind == "codes":
            fits_a_byte = not any(self.starts) and max(self.sizes) <= 256
            return np.uint8 if fits_a_byte else np.int32
        return np.uint8 if self.kind in ("pixels", "text") else np.float32

    @property
    def is_feedback(self) -> bool:
        return self.kind in ("last_action", "last_reward")

    def read(self, value: Any) -> Any:
        if self.kind == "text":
            return str(value)
        # This copies, because environments may write their next observation into the same array.
        array: np.ndarray = np.asarray(value).astype(self.dtype)
        if self.kind == "pixels":
            array = self._resized(np.moveaxis(array, -3, -1) if self.channels_first else array)
        return array.reshape(self.shape)

    def _resized(self, pixels: np.ndarray) -> np.ndarray:
        frames, (height, width) = pixels if len(self.shape) == 4 else [pixels], self.shape[-3:-1]
        if frames[0].shape[:2] == (height, width):
            return pixels
        return np.array([_shrink(frame, height, width) for frame in frames])


def _shrink(frame: np.ndarray, height: int, width: int) -> np.ndarray:
    if frame.ndim == 3 and frame.shape[2] > 4 and (len(frame) % height or frame.shape[1] % width):
        # OpenCV averages more than four channels only by a whole factor.
        return np.dstack([_shrink(plane, height, width) for plane in np.moveaxis(frame, -1, 0)])
    return cv2.resize(frame, (width, height), interpolation=cv2.INTER_AREA)


@dataclass
class ActionPart:
    """One array in a composite action."""

    path: list[str] = field(default_factory=list)
    """The keys that lead to it in the nested action."""
    containers: list[Literal["dict", "tuple"]] = field(default_factory=list)
    """The kind of container that each of those keys indexes."""
    shape: list[int] = field(default_factory=list)
    dtype: DType = "int64"
    sizes: list[int] = field(default_factory=list)
    """The number of options of each element. It is empty for a `Box`."""
    starts: list[int] = field(default_factory=list)
    """The lowest option of each element."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass
class Spaces:
    """An environment's observations and actions."""

    inputs: dict[str, Input] = field(default_factory=dict)
    """The policy's inputs by name. All of `spaces` is filled in from the environment."""
    actions: int = 0
    """The total number of an action's discrete options and continuous dimensions."""
    first_action: int = 0
    action_shape: list[int] = field(default_factory=list)
    low: list[float] = field(default_factory=list)
    high: list[float] = field(default_factory=list)
    masked: bool = False
    action_dtype: DType | None = None
    """The action's dtype, unless it is float32 for a `Box` or int64 for `Discrete`."""
    action_parts: list[ActionPart] = field(default_factory=list)
    """The parts of a composite action. It is empty for a single `Discrete` or `Box`."""

    @property
    def parts(self) -> list[ActionPart]:
        """`action_parts`, or else the single `Discrete` or `Box` as one part."""
        sizes, starts = ([], []) if self.low else ([self.actions], [self.first_action])
        return self.action_parts or [
            ActionPart(shape=self.action_shape, sizes=sizes, starts=starts)
        ]

    @property
    def options(self) -> int:
        """The number of discrete options, which come first among `actions`."""
        return self.actions - len(self.low)

    @property
    def option_counts(self) -> list[int]:
        """The number of options of each discrete choice."""
        return [size for part in self.parts for size in part.sizes]

    def read(self, observation: Any, info: Mapping[str, Any]) -> Observation:
        """Return what the policy sees of one environment's observation."""
        seen = {}
        for name, source in self.inputs.items():
            try:
                if not source.is_feedback:
                    seen[name] = source.read(find(observation, source.path))
            except MISFITS as error:
                raise misfit(name, source.shape, error) from None
        return seen | {MASK: self._mask(find_mask(observation, info))} if self.masked else seen

    def read_batch(self, observation: Any, info: Mapping[str, Any]) -> Observations:
        """Return what the policy sees of a vector environment's observations."""
        seen: Observations = {}
        for name, source in self.inputs.items():
            try:
                values = find(observation, source.path)
                if source.kind in ("vector", "codes"):
                    array: np.ndarray = np.asarray(values).astype(source.dtype, order="C")
                    seen[name] = array.reshape(-1, *source.shape)
                elif not source.is_feedback:
                    seen[name] = as_array([source.read(value) for value in values])
            except MISFITS as error:
                raise misfit(name, source.shape, error) from None
        if self.masked:
            masks = find_mask(observation, info)
            if self.action_parts or masks is None:
                rows = range(len(next(iter(seen.values()))))
                seen[MASK] = np.array([self._mask(row_of(masks, row)) for row in rows])
            else:
                seen[MASK] = np.array(masks, bool)[:, : self.options]
        return seen

    def _mask(self, mask: Any) -> np.ndarray:
        if mask is None:
            raise EnvError(f"gave an `{MASK}` at first, but not with every observation")
        try:
            if parts := self.action_parts:
                if isinstance(mask, Mapping | tuple) and parts[0].path:
                    mask = [find(mask, part.path) for part in parts if part.sizes]
                return _all_flags(mask).reshape(self.options)
            return np.array(mask, bool)[..., : self.options].reshape(self.options)
        except MISFITS:
            raise EnvError(
                f"gave an `{MASK}` that is not a flag for each of its {self.options} options"
            ) from None

    def feedback(self, action: Any = None, reward: Any = 0.0) -> Observations:
        """Return any inputs that hold the last action and reward. Without an action they are 0."""
        inputs = {}
        for name, source in self.inputs.items():
            if source.kind == "last_reward":
                inputs[name] = np.array(reward, np.float32)[..., None]
            elif source.kind == "last_action":
                blank = np.zeros((*np.shape(reward), self.actions))
                inputs[name] = (blank if action is None else self._taken(action)).astype(np.float32)
        return inputs

    def _taken(self, action: Any) -> np.ndarray:
        """Return the policy's action as one-hot codes, and then its values within their bounds."""
        if not (self.low or self.action_parts):
            return np.equal.outer(action, np.arange(self.actions))
        codes, values = np.split(np.asarray(action), [self.options], -1)
        return np.concatenate([codes, np.clip(values, self.low, self.high)], -1)

    def check_values(self, observations: Observations) -> None:
        """Refuse NaN, and a `Discrete` or `MultiDiscrete` observation outside its space."""
        for name, source in self.inputs.items():
            values = observations[name]
            if values.dtype == np.float32 and not np.isfinite(values).all():
                raise EnvError(f"returned NaN or infinity in `{name}`")
            if source.kind == "codes" and len(source.shape) == 1:
                codes = values - np.array(source.starts)
                if (codes < 0).any() or (codes >= source.sizes).any():
                    raise EnvError(f"returned a value of `{name}` that is outside its space")

    def for_env(self, action: Any) -> Any:
        """Convert the policy's action, or a batch of them, to the environment's action space."""
        if self.action_parts:
            codes, values = np.split(self._taken(action), [self.options], -1)
            return self._decode(codes, values)
        if self.low:
            bounded = np.clip(action, self.low, self.high)
            return _as_dtype(bounded, self.action_shape, self.action_dtype or "float32")
        chosen = action + self.first_action
        return np.asarray(chosen, self.action_dtype)[()] if self.action_dtype else chosen

    def _decode(self, codes: np.ndarray, values: np.ndarray) -> Any:
        """Turn the policy's one-hot codes and continuous values into the environment's actions."""
        leaves = []
        for part in self.parts:
            if part.sizes:
                *groups, codes = np.split(codes, np.cumsum(part.sizes), -1)
                flat = np.stack([group.argmax(-1) for group in groups], -1) + part.starts
            else:
                flat, values = np.split(values, [part.size], -1)
            leaf = _as_dtype(flat, part.shape, part.dtype)
            leaves.append((part, leaf.item() if part.sizes and not leaf.ndim else leaf))
        return _nest(leaves, depth=0)

    def flatten(self, action: Any) -> np.ndarray:
        """Return an environment's action as a flat array of its numbers, part after part."""
        arrays = [
            np.asarray(find(action, part.path), float).reshape(part.size) for part in self.parts
        ]
        return np.concatenate(arrays)

    def encode(self, flat: np.ndarray) -> np.ndarray:
        """Turn flattened actions into labels, or raise `ValueError` for an unknown option."""
        codes, values = [], []
        for part in self.parts:
            elements, flat = np.split(flat, [part.size], -1)
            if not part.sizes:
                values.append(elements)
            for index, (size, start) in enumerate(zip(part.sizes, part.starts, strict=True)):
                codes.append(elements[..., index, None] == start + np.arange(size))
        if not all(code.any(-1).all() for code in codes):
            raise ValueError("not one of the options")
        return np.concatenate([*codes, *values], -1, dtype=np.float32)

    def uniform_label(self) -> np.ndarray:
        """Return equal probabilities for each choice's options, and zero for continuous values."""
        shares = [1 / count for count in self.option_counts for _ in range(count)]
        return np.array(shares + [0] * len(self.low), np.float32)

    def blank(self, *batch: int) -> Observations:
        """Return zero observations of the right shapes and types, with every action allowed."""
        blank: Observations = {
            name: np.zeros((*batch, *source.shape), source.dtype)
            for name, source in self.inputs.items()
        }
        return blank | ({MASK: np.ones((*batch, self.options), bool)} if self.masked else {})


def find(nested: Any, path: Sequence[str]) -> Any:
    """Return the part of a nested observation, action or mask that `path` leads to."""
    for key in path:
        nested = nested[key if isinstance(nested, Mapping) else int(key)]
    return nested


def _as_dtype(values: np.ndarray, shape: Sequence[int], dtype: DType) -> np.ndarray:
    """Reshape `[..., size]` values to `[..., *shape]`, rounding them for an integer `dtype`."""
    values = values if dtype.startswith("float") else values.round()
    return values.astype(dtype).reshape((*values.shape[:-1], *shape))


def _nest(leaves: list[tuple[ActionPart, Any]], depth: int) -> Any:
    first, value = leaves[0]
    if depth == len(first.path):
        return value
    children = {
        key: _nest([leaf for leaf in leaves if leaf[0].path[depth] == key], depth + 1)
        for key in dict.fromkeys(part.path[depth] for part, _ in leaves)
    }
    return children if first.containers[depth] == "dict" else tuple(children.values())


def _all_flags(mask: Any) -> np.ndarray:
    if isinstance(mask, list | tuple):
        return np.concatenate([_all_flags(piece) for piece in mask])
    return np.ravel(mask).astype(bool)


def misfit(name: str, shape: Sequence[int], error: Exception) -> EnvError:
    cause = f"it has no key {error}" if isinstance(error, KeyError) else str(error).strip()
    return EnvError(f"returned `{name}` that cannot be read in the shape {tuple(shape)}: {cause}")


def row_of(batch: Any, row: int) -> Any:
    """Return one environment's part of a vector environment's `info` or nested masks."""
    if isinstance(batch, Mapping):
        # Gymnasium marks under `_KEY` which environments have a value for `KEY`.
        return {
            key: row_of(values, row)
            for key, values in batch.items()
            if not key.startswith("_") and (f"_{key}" not in batch or batch[f"_{key}"][row])
        }
    if isinstance(batch, tuple):
        return tuple(row_of(values, row) for values in batch)
    return None if batch is None else batch[row]


def find_mask(observation: Any, info: Mapping[str, Any]) -> Any:
    is_inside = isinstance(observation, Mapping) and MASK in observation
    return observation[MASK] if is_inside else info.get(MASK)


@functools.lru_cache(4096)
def bag_of_words(text: str) -> np.ndarray:
    """Mark which words and word pairs occur in `text`. Hashing them needs no vocabulary."""
    words = re.findall(r"\w+", text.lower())
    bag = np.zeros(TEXT_BUCKETS, np.uint8)
    for term in (*words, *map(" ".join, itertools.pairwise(words))):
        bag[zlib.crc32(term.encode()) % TEXT_BUCKETS] = 1
    return bag


def as_array(values: Sequence[Any]) -> np.ndarray:
    return np.array(list(map(bag_of_words, values)) if isinstance(values[0], str) else values)


def stack(observations: Sequence[Observation]) -> Observations:
    return {name: as_array([row[name] for row in observations]) for name in observations[0]}

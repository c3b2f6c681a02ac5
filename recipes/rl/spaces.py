"""What a policy sees and does, in a form that is saved with it and needs no environment."""

import functools
import itertools
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import cv2
import numpy as np

from recipes.rl import actions as composite
from recipes.rl.actions import ActionPart, DType, as_dtype, find

MASK = "action_mask"
TEXT_BUCKETS = 512
MISFITS = (LookupError, TypeError, ValueError, OverflowError, RuntimeError, cv2.error)
"""What reading a value of the wrong type, shape or nesting raises."""

Observation = dict[str, Any]
"""One environment's inputs by name: arrays, and text as it came."""
Observations = dict[str, np.ndarray]
"""Several environments' inputs, stacked."""


class EnvError(Exception):
    """An environment broke its contract. The message completes "the environment NAME ..."."""


@dataclass
class Input:
    """One part of an observation, or what the policy is told about its last step."""

    kind: Literal["vector", "codes", "pixels", "text", "last_action", "last_reward"] = "vector"
    path: list[str] = field(default_factory=list)
    """The keys that lead to it in a nested observation."""
    shape: list[int] = field(default_factory=list)
    """As the network takes it. Pixels are `[height, width, channels]`, after any frames."""
    sizes: list[int] = field(default_factory=list)
    """How many codes each place on the last axis has."""
    starts: list[int] = field(default_factory=list)
    """The lowest code of each."""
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
        # A copy, because environments may write their next observation into the same array.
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
class Spaces:
    """An environment's observations and actions."""

    inputs: dict[str, Input] = field(default_factory=dict)
    """Like all of `spaces`, filled in from the environment."""
    actions: int = 0
    """How many discrete options and continuous dimensions an action has in all."""
    first_action: int = 0
    action_shape: list[int] = field(default_factory=list)
    low: list[float] = field(default_factory=list)
    high: list[float] = field(default_factory=list)
    masked: bool = False
    action_dtype: DType | None = None
    """Where it is not float32 for a `Box`, or int64 for `Discrete`."""
    action_parts: list[ActionPart] = field(default_factory=list)
    """For any action but one `Discrete` or one `Box`."""

    @property
    def is_continuous(self) -> bool:
        """Whether an action is one `Box`."""
        return bool(self.low) and not self.action_parts

    @property
    def options(self) -> int:
        """How many of `actions` are discrete. They come first."""
        return self.actions - len(self.low)

    @property
    def option_counts(self) -> list[int]:
        """The options of each discrete choice."""
        counts = [size for part in self.action_parts for size in part.sizes]
        return counts or [self.options] * bool(self.options)

    def read(self, observation: Any, info: Mapping[str, Any]) -> Observation:
        """What the policy sees of one environment's observation."""
        seen = {}
        for name, source in self.inputs.items():
            try:
                if not source.is_feedback:
                    seen[name] = source.read(find(observation, source.path))
            except MISFITS as error:
                raise misfit(name, source.shape, error) from None
        return seen | {MASK: self._mask(find_mask(observation, info))} if self.masked else seen

    def read_batch(self, observation: Any, info: Mapping[str, Any]) -> Observations:
        """The same for a vector environment's observation."""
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
                seen[MASK] = np.array([self._mask(row) for row in _rows(masks)])
            else:
                seen[MASK] = np.array(masks, bool)[:, : self.options]
        return seen

    def _mask(self, mask: Any) -> np.ndarray:
        if mask is None:
            raise EnvError(f"gave an `{MASK}` at first, but not with every observation")
        try:
            if self.action_parts:
                return composite.flatten_mask(self.action_parts, mask).reshape(self.options)
            return np.array(mask, bool)[..., : self.options].reshape(self.options)
        except MISFITS:
            raise EnvError(
                f"gave an `{MASK}` that is not a flag for each of its {self.options} options"
            ) from None

    def feedback(self, action: Any = None, reward: Any = 0.0) -> Observations:
        """Any inputs that hold the last action and reward, or batches of them. At first, zeros."""
        inputs = {}
        for name, source in self.inputs.items():
            if source.kind == "last_reward":
                inputs[name] = np.array(reward, np.float32)[..., None]
            elif source.kind == "last_action":
                blank = np.zeros((*np.shape(reward), self.actions))
                inputs[name] = (blank if action is None else self._taken(action)).astype(np.float32)
        return inputs

    def _taken(self, action: Any) -> np.ndarray:
        """The policy's action as one-hot codes, and then its values within their bounds."""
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
        """The policy's action, or a batch of them, as an element of the environment's space."""
        if self.action_parts:
            codes, values = np.split(self._taken(action), [self.options], -1)
            return composite.decode(self.action_parts, codes, values)
        if self.low:
            bounded = np.clip(action, self.low, self.high)
            return as_dtype(bounded, self.action_shape, self.action_dtype or "float32")
        chosen = action + self.first_action
        return np.asarray(chosen, self.action_dtype)[()] if self.action_dtype else chosen

    def uniform_label(self) -> np.ndarray:
        """Equal probabilities for each choice's options, and zero for continuous values."""
        shares = [1 / count for count in self.option_counts for _ in range(count)]
        return np.array(shares + [0] * len(self.low), np.float32)

    def blank(self, *batch: int) -> Observations:
        """Zero observations of the right shapes and types, with every action allowed."""
        blank: Observations = {
            name: np.zeros((*batch, *source.shape), source.dtype)
            for name, source in self.inputs.items()
        }
        return blank | ({MASK: np.ones((*batch, self.options), bool)} if self.masked else {})


def misfit(name: str, shape: Sequence[int], error: Exception) -> EnvError:
    cause = f"it has no key {error}" if isinstance(error, KeyError) else str(error).strip()
    return EnvError(f"returned `{name}` that cannot be read in the shape {tuple(shape)}: {cause}")


def _rows(batch: Any) -> Sequence[Any]:
    """Each environment's part of a vector environment's nested arrays."""
    if isinstance(batch, Mapping):
        columns = {key: _rows(part) for key, part in batch.items() if not key.startswith("_")}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if isinstance(batch, tuple):
        return list(zip(*map(_rows, batch), strict=True))
    return [None] if batch is None else batch


def find_mask(observation: Any, info: Mapping[str, Any]) -> Any:
    is_inside = isinstance(observation, Mapping) and MASK in observation
    return observation[MASK] if is_inside else info.get(MASK)


@functools.lru_cache(4096)
def bag_of_words(text: str) -> np.ndarray:
    """Which words and pairs of neighbours occur. Hashing them needs no vocabulary."""
    words = re.findall(r"\w+", text.lower())
    bag = np.zeros(TEXT_BUCKETS, np.uint8)
    for term in (*words, *map(" ".join, itertools.pairwise(words))):
        bag[zlib.crc32(term.encode()) % TEXT_BUCKETS] = 1
    return bag


def as_array(values: Sequence[Any]) -> np.ndarray:
    return np.array(list(map(bag_of_words, values)) if isinstance(values[0], str) else values)


def stack(observations: Sequence[Observation]) -> Observations:
    return {name: as_array([row[name] for row in observations]) for name in observations[0]}

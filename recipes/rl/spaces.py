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

MASK = "action_mask"
TEXT_BUCKETS = 512

Observation = dict[str, Any]
"""One environment's inputs by name: arrays, and text as it came."""
Observations = dict[str, np.ndarray]
"""Several environments' inputs, stacked."""


class EnvError(Exception):
    """An environment broke its contract. The message completes "the environment NAME ..."."""


@dataclass
class Input:
    """One part of an observation."""

    kind: Literal["vector", "codes", "pixels", "text"] = "vector"
    path: list[str] = field(default_factory=list)
    """The keys that lead to it in a nested observation."""
    shape: list[int] = field(default_factory=list)
    """As the network takes it."""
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
        return np.float32 if self.kind == "vector" else np.uint8

    def find(self, observation: Any) -> Any:
        for key in self.path:
            observation = observation[key if isinstance(observation, Mapping) else int(key)]
        return observation

    def read(self, value: Any) -> Any:
        if self.kind == "text":
            return str(value)
        # A copy, because environments may write their next observation into the same array.
        array: np.ndarray = np.array(value, self.dtype)
        if self.kind == "pixels":
            array = np.moveaxis(array, 0, -1) if self.channels_first else array
            if list(array.shape[:2]) != self.shape[:2]:
                array = cv2.resize(array, self.shape[1::-1], interpolation=cv2.INTER_AREA)
        return array.reshape(self.shape)


@dataclass
class Spaces:
    """An environment's observations and actions."""

    inputs: dict[str, Input] = field(default_factory=dict)
    """Like all of `spaces`, filled in from the environment."""
    actions: int = 0
    """How many discrete actions, or dimensions of a continuous one."""
    first_action: int = 0
    action_shape: list[int] = field(default_factory=list)
    low: list[float] = field(default_factory=list)
    high: list[float] = field(default_factory=list)
    masked: bool = False

    @property
    def is_continuous(self) -> bool:
        return bool(self.low)

    def read(self, observation: Any, info: Mapping[str, Any]) -> Observation:
        """What the policy sees of one environment's observation."""
        seen = {name: source.read(source.find(observation)) for name, source in self.inputs.items()}
        return seen | {MASK: self._mask(observation, info)} if self.masked else seen

    def read_batch(self, observation: Any, info: Mapping[str, Any]) -> Observations:
        """The same for a vector environment's observation."""
        seen: Observations = {}
        for name, source in self.inputs.items():
            values = source.find(observation)
            if source.kind in ("vector", "codes"):
                seen[name] = np.array(values, source.dtype, order="C").reshape(-1, *source.shape)
            else:
                seen[name] = as_array([source.read(value) for value in values])
        return seen | {MASK: self._mask(observation, info)} if self.masked else seen

    def _mask(self, observation: Any, info: Mapping[str, Any]) -> np.ndarray:
        mask = find_mask(observation, info)
        if mask is None:
            raise EnvError(f"gave an `{MASK}` at first, but not with every observation")
        return np.array(mask, bool)[..., : self.actions]

    def for_env(self, action: Any) -> Any:
        """The policy's action, or a batch of them, as the environment takes it."""
        if not self.is_continuous:
            return action + self.first_action
        bounded = np.clip(action, self.low, self.high).astype(np.float32)
        return bounded.reshape((*bounded.shape[:-1], *self.action_shape))

    def blank(self, *batch: int) -> Observations:
        """Zero observations of the right shapes and types, with every action allowed."""
        blank: Observations = {
            name: np.zeros((*batch, *source.shape), source.dtype)
            for name, source in self.inputs.items()
        }
        return blank | ({MASK: np.ones((*batch, self.actions), bool)} if self.masked else {})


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

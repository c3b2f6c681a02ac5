"""Randomness as a function of a seed and a position, so that none of it needs saving."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def _sequence(seed: int, keys: tuple[int | str, ...]) -> np.random.SeedSequence:
    numbers = [zlib.crc32(key.encode()) if isinstance(key, str) else int(key) for key in keys]
    return np.random.SeedSequence(seed, spawn_key=numbers)


def rng_for(seed: int, *keys: int | str) -> np.random.Generator:
    """An independent stream for each combination of keys, such as `("noise", step)`."""
    return np.random.default_rng(_sequence(seed, keys))


def seed_globals(seed: int, *keys: int | str, devices: bool = True) -> None:
    """Seed the global generators of Python, NumPy and torch, for code that takes no generator."""
    number = int(_sequence(seed, ("globals", *keys)).generate_state(1, np.uint64)[0])
    random.seed(number)
    np.random.seed(divmod(number, 2**32))
    torch.default_generator.manual_seed(number)
    if devices and torch.accelerator.is_available():
        torch.manual_seed(number)


@contextmanager
def preserved_globals() -> Iterator[None]:
    """Put the host's global generators back as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)

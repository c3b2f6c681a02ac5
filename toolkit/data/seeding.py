"""Randomness as a function of a seed and a position, so that none of it needs saving."""

import hashlib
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
    """A generator for `seed` that is independent for each combination of `keys`.

    Example:
        noise = rng_for(config.seed, "noise", clock.step).normal(size=8)
    """
    return np.random.default_rng(_sequence(seed, keys))


def seed_globals(seed: int, *keys: int | str, device: torch.device | None = None) -> None:
    """Seed the global generators of Python, NumPy and torch, for code that takes no generator.

    Args:
        seed: The run's.
        *keys: As for `rng_for`.
        device: Also seed this device's generator.
    """
    number = int(_sequence(seed, ("globals", *keys)).generate_state(1, np.uint64)[0])
    _seed(number, device)


def seed_globals_at(seed: int, position: int, device: torch.device) -> None:
    """`seed_globals` for the step at `position`. A hash is much quicker than a `SeedSequence`."""
    hashed = hashlib.blake2b(f"{seed} {position}".encode(), digest_size=8)
    _seed(int.from_bytes(hashed.digest()), device)


def seed_globals_like(rng: np.random.Generator) -> None:
    """Seed the host's global generators from the state of `rng`, without advancing it."""
    _seed(rng.bit_generator.state["state"]["state"] >> 64)


def _seed(number: int, device: torch.device | None = None) -> None:
    random.seed(number)
    np.random.seed(number % 2**32)
    torch.default_generator.manual_seed(number)
    if device and device.type != "cpu":
        torch.get_device_module(device).manual_seed(number)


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

"""Episode seeds. Testing, validation and training draw them from disjoint ranges."""

from typing import Literal

from toolkit.data import rng_for

Split = Literal["test", "val"]
_FIRST_TASK = {"test": 0, "val": 2**29}
_FIRST_TRAINING = 2**30


def task_seeds(split: Split, count: int) -> range:
    """The same for every run, and a longer list begins with a shorter one."""
    return range(_FIRST_TASK[split], _FIRST_TASK[split] + count)


def training_seed(seed: int, *keys: int | str) -> int:
    return int(rng_for(seed, "episode", *keys).integers(_FIRST_TRAINING, 2**31 - 2**20))

"""Timing the speed test's workloads in turn, each in a process of its own.

Precision and kernel choices belong to a process, and so does the peak of its memory.
"""

import importlib
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any

import torch
from accelerate.utils import patch_environment

from recipes.speed_test import configure, prepared
from toolkit.performance.graphs import CALLS_BEFORE_CAPTURE

_TURNS, _SECONDS_A_TURN = 5, 0.5
_stack = ExitStack()
_step: Callable[[], object]


@dataclass
class Work:
    recipe: str
    settings: dict[str, Any] = field(default_factory=dict)
    trains: bool = False
    on_cpu: bool = False
    environment: dict[str, str] = field(default_factory=dict)

    def changed(self, **settings: Any) -> "Work":
        return replace(self, settings=self.settings | settings)


@dataclass
class Timing:
    ms: float
    gib: float
    """The peak of the GPU's tensors."""


def in_turns(*works: Work) -> list[Timing]:
    """Each one's median over the turns."""
    with started(*works) as time_them:
        return time_them()


@contextmanager
def started(*works: Work, seconds: float = _SECONDS_A_TURN) -> Iterator[Callable[[], list[Timing]]]:
    """Warm the works up, and yield a function that times them in turns of `seconds`."""
    context = multiprocessing.get_context("spawn")

    def time_them() -> list[Timing]:
        turns = [[pool.submit(_turn, seconds).result() for pool in pools] for _ in range(_TURNS)]
        return list(map(Timing, map(median, zip(*turns, strict=True)), peaks))

    with ExitStack() as stack:
        pools, peaks = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in works], []
        for pool, work in zip(pools, works, strict=True):
            with patch_environment(**work.environment):
                peaks.append(pool.submit(_start, work).result())
        yield time_them


def _start(work: Work) -> float:
    global _step
    if work.on_cpu:
        os.environ["ACCELERATE_USE_CPU"] = "true"
    recipe = importlib.import_module(f"recipes.workloads.{work.recipe}")
    config, share = configure(recipe.Config, dict(work.settings), work.trains)
    workload, performance = _stack.enter_context(prepared(recipe, config, share, work.trains))
    _step = workload.step
    _step()
    if performance.device.type != "cuda":
        return 0
    torch.cuda.reset_peak_memory_stats()  # The tuning of kernels is over, and the capture to come.
    for _ in range(CALLS_BEFORE_CAPTURE + 1):
        _step()
    return torch.cuda.max_memory_allocated() / 2**30


def _turn(seconds: float) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else torch.cpu.synchronize
    wait()
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        _step()
        count += 1
    wait()
    return 1000 * (time.perf_counter() - start) / count

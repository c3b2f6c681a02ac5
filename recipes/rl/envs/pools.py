"""Pools of numbered environments, in this process or shared among subprocesses.

Gymnasium's vector environments do not fit: they take a process for each environment, and choose
each episode's seed themselves.
"""

import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from multiprocessing import Pipe, Process
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from recipes.rl.config import Config
from recipes.rl.envs.guard import TICKS, guarded, timeout_error
from toolkit import Crash, UserError, distributed

_SECONDS_TO_CLOSE = 2


class LocalPool:
    """Samplers in this process. Each is made when it is first called."""

    def __init__(self, make: Callable[[], Any], env: str, timeout: float) -> None:
        self._samplers: dict[int, Any] = defaultdict(make)
        self._env, self._timeout = env, timeout

    def call(self, method: str, arguments: Mapping[int, Any]) -> dict[int, Any]:
        """Call a method of each numbered sampler with its argument. Results keep the order."""
        with guarded(self._env, self._timeout):
            return {
                slot: getattr(self._samplers[slot], method)(argument)
                for slot, argument in arguments.items()
            }

    def close(self) -> None:
        # A failure here would hide the one that led to it.
        with suppress(Exception):
            self.call("close", dict.fromkeys(self._samplers))


class ProcessPool:
    """Samplers that are shared among subprocesses. Each starts when it is first needed."""

    def __init__(self, make: Callable[[], Any], env: str, timeout: float, count: int) -> None:
        self._make, self._env, self._timeout, self._count = make, env, timeout, count
        self._workers: dict[int, tuple[Process, Connection]] = defaultdict(self._start)

    def _start(self) -> tuple[Process, Connection]:
        parent_end, child_end = Pipe()
        worker = Process(target=_serve, args=(child_end, self._make, self._env), daemon=True)
        worker.start()
        child_end.close()
        return worker, parent_end

    def call(self, method: str, arguments: Mapping[int, Any]) -> dict[int, Any]:
        shares: dict[int, dict[int, Any]] = defaultdict(dict)
        for slot, argument in arguments.items():
            shares[slot % self._count][slot] = argument
        for number, share in shares.items():
            with suppress(OSError):  # A worker's death shows when its answer is due.
                self._workers[number][1].send((method, share))
        results: dict[int, Any] = {}
        for number in shares:
            results |= self._receive(*self._workers[number])
        return {slot: results[slot] for slot in arguments}

    def _receive(self, worker: Process, pipe: Connection) -> dict[int, Any]:
        try:
            if not any(pipe.poll(self._timeout / TICKS or None) for _ in range(TICKS)):
                raise timeout_error(self._env, self._timeout)
            answer = pipe.recv()
        except (EOFError, OSError):
            worker.join(_SECONDS_TO_CLOSE)
            raise Crash(
                f"the environment {self._env} crashed: its process ended with status "
                f"{worker.exitcode}"
            ) from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        for _, pipe in self._workers.values():
            with suppress(OSError):
                pipe.send(None)
        for worker, pipe in self._workers.values():
            worker.join(_SECONDS_TO_CLOSE)
            worker.kill()
            pipe.close()


def _serve(pipe: Connection, make: Callable[[], Any], env: str) -> None:
    distributed.start_worker()
    with closing(LocalPool(make, env, timeout=0)) as pool, suppress(EOFError, OSError):
        while request := pipe.recv():
            try:
                pipe.send(pool.call(*request))
            except UserError as error:
                pipe.send(error)
            except Exception:  # Pickling would drop its traceback, and may fail.
                pipe.send(RuntimeError(f"in a worker process:\n{traceback.format_exc()}"))


Pool = LocalPool | ProcessPool


def make_pool(make: Callable[[], Any], config: Config) -> Pool:
    if config.workers:
        return ProcessPool(make, config.env, config.timeout, config.workers)
    return LocalPool(make, config.env, config.timeout)


def expert_labels(
    pool: Pool, slots: Iterable[int], config: Config
) -> tuple[np.ndarray, np.ndarray]:
    """Return each slot's label and whether the expert gave one. A missing label is uniform."""
    answers = pool.call("ask_expert", dict.fromkeys(slots)).values()
    filler = config.spaces.uniform_label()
    labels = np.array([filler if label is None else label for label in answers])
    return labels, np.array([label is not None for label in answers])

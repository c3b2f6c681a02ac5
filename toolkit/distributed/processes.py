"""Talking to the other processes of a launch, and ending with them."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import cv2
import torch
import torch.distributed as dist

from toolkit.errors import UserError
from toolkit.stopping import STOP_SIGNALS

T = TypeVar("T")


def rank() -> int:
    """This process's number, from 0."""
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    """How many processes the launch has."""
    return dist.get_world_size() if dist.is_initialized() else 1


def all_gather(value: T) -> list[T]:
    """Every process's `value`, which may be any picklable object, by rank. All must call it."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def any_process(condition: object) -> bool:
    """Whether `condition` holds on any process. Cheap enough to ask at every step."""
    if world_size() == 1:
        return bool(condition)
    flag = torch.tensor(
        float(bool(condition)), device="cuda" if "nccl" in dist.get_backend() else "cpu"
    )
    dist.all_reduce(flag)
    return bool(flag)


def on_all_processes(work: Callable[[], T]) -> list[T]:
    """Run `work` on each process and gather the results. A `UserError` on one is raised on all."""
    outcome: T | UserError
    try:
        outcome = work()
    except UserError as error:
        if world_size() == 1:
            raise
        outcome = UserError(str(error))
    outcomes = all_gather(outcome)
    for result in outcomes:
        if isinstance(result, UserError):
            raise result
    return outcomes  # type: ignore[return-value]


def on_main_process(work: Callable[[], T]) -> T:
    """Run `work` on the main process alone. All wait for it, and get its result or its error."""
    return on_all_processes(work if rank() == 0 else lambda: None)[0]  # type: ignore[arg-type,return-value]


def is_launched() -> bool:
    """Whether `accelerate launch` or `torchrun` started this process."""
    return "ACCELERATE_DYNAMO_MODE" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ


def die_with_parent() -> None:
    """A killed launcher leaves its children running, and they would go on writing to the run."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    if not any(thread.name == "parent-watch" for thread in threading.enumerate()):
        threading.Thread(target=watch, name="parent-watch", daemon=True).start()


def start_worker(_: int = 0) -> None:
    """Call first in a helper process, such as a loader's. It then ends with its parent."""
    cv2.setNumThreads(0)
    # Only the thread that hands tensors over reports this way, when the parent hangs up on it.
    sys.excepthook = lambda *_: None
    # A stop signal reaches the whole process group, and a dying worker would abort the save.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    die_with_parent()

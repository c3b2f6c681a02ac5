"""`--restarts` and `--accumulate auto`: running the program again after it has failed.

Each launched process becomes the supervisor of a copy of itself, so this works under any launcher
and on any number of machines. The supervisors agree through the launch's store.
"""

import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import torch.distributed as dist

from toolkit.console import logger
from toolkit.distributed import launching, processes
from toolkit.errors import MISTAKE, UNFINISHED, Crash
from toolkit.stopping import STOP_SIGNALS

_PLACE_FILE, _ATTEMPT = "STEADYLOOP_PLACE_FILE", "TORCHELASTIC_RESTART_COUNT"
NEEDS_LAUNCH = "--restarts and --accumulate auto need a script that calls launch(train, Config)"
_POLL_SECONDS, _SECONDS_TO_EXIT = 0.1, 5
_INTERRUPTED = 128 + signal.SIGINT


class Retry(Crash):
    """A failure whose cause is already mended, so that going on counts as no restart."""

    status = 76


def is_supervised() -> bool:
    return _PLACE_FILE in os.environ


def note_place(folder: Path, step: int) -> None:
    """Tell the supervisor, if there is one, where this process stands in case it dies."""
    if path := os.environ.get(_PLACE_FILE):
        with open(path, "r+") as file:  # noqa: PTH123  (Path's costs more, at every step.)
            file.write(f"after step {step} of {folder}\n")


def supervise(restarts: int) -> NoReturn:
    """Run this program until it ends, or has failed for good, and exit with its status."""
    if processes.is_launched():
        processes.die_with_parent()
    if processes.best_device().type == "cpu":
        launching.start_dropped_processes()
    supervisor, previous = _Supervisor(), None
    for attempt in itertools.count():
        status, place = supervisor.run(attempt)
        if status in (0, MISTAKE, UNFINISHED, _INTERRUPTED):
            supervisor.exit(status)
        if status != Retry.status:
            cause = signal.Signals(-status).name if status < 0 else f"status {status}"
            failure = f"the run ended with {cause} {place or 'before its first step'}"
            if failure == previous or not restarts:
                reason = "as it did before" if failure == previous else "and no restart is left"
                logger.error(f"{failure}, {reason}")
                supervisor.exit(1)
            previous, restarts = failure, restarts - 1
            logger.warning(f"{failure}; restarting, with {restarts} more to spare")
    raise AssertionError


class _Supervisor:
    def __init__(self) -> None:
        self._store: dist.Store = dist.HashStore()
        self._rank, self._count = 0, launching.launched_processes()
        if self._count > 1:
            store, self._rank, _ = next(dist.rendezvous("env://"))
            self._store = dist.PrefixStore(f"supervisors-{os.environ.get(_ATTEMPT)}", store)
        self._child: subprocess.Popen | None = None
        self._must_stop = False
        for number in STOP_SIGNALS:
            signal.signal(number, self._pass_on)

    def _pass_on(self, number: int, _: object) -> None:
        self._must_stop = True
        if self._child:
            self._child.send_signal(number)

    def run(self, attempt: int) -> tuple[int, str]:
        """Run the program on all processes. Return the first failure's status and place, or 0."""
        with tempfile.NamedTemporaryFile("r", prefix="steadyloop-") as place:
            # A launcher may restart too, and each attempt needs its own keys in the store.
            number = 10_000 * int(os.environ.get(_ATTEMPT, 0)) + attempt
            own = {_PLACE_FILE: place.name, _ATTEMPT: str(number)}
            own["TORCHELASTIC_USE_AGENT_STORE"] = "True"
            command = [sys.executable, *sys.orig_argv[1:]]
            self._child = subprocess.Popen(command, env=os.environ | own)
            key = f"{attempt}/outcome"
            while self._child.poll() is None and not self._store.check([key]):
                time.sleep(_POLL_SECONDS)
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(_SECONDS_TO_EXIT)
            self._child.kill()
            status = self._child.wait()
            if self._must_stop and status not in (0, MISTAKE, _INTERRUPTED):
                status = UNFINISHED
            if status or self._store.add(f"{attempt}/succeeded", 1) == self._count:
                self._store.compare_set(key, "", f"{status} {place.readline().strip()}")
        # No process may start again while another of this attempt still writes to the folder.
        self._store.add(f"{attempt}/ended", 1)
        while self._store.add(f"{attempt}/ended", 0) < self._count:
            time.sleep(_POLL_SECONDS)
        first, _, where = self._store.get(key).decode().partition(" ")
        return int(first), where

    def exit(self, status: int) -> NoReturn:
        # The first process may host the store, so it leaves last.
        self._store.add("left", 1)
        while self._rank == 0 and self._store.add("left", 0) < self._count:
            time.sleep(_POLL_SECONDS)
        sys.exit(status)

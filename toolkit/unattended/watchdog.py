"""Ending a process that makes no progress, after writing down where each of its threads stands.

A thread reports progress to this file, run as a small program of its own, which can act even when
compiled code holds the interpreter's lock. It counts its own ticks and not the time of day, so a
suspended job is no hang.
"""

import faulthandler
import os
import select
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

import psutil

_ALIVE, _GIVE_UP = b".", b"!"
_DUMP_SIGNAL = signal.SIGUSR2
# After a stop request, a step may take this long, or three times the longest so far.
_SECONDS_TO_STOP = 20


class Watchdog:
    """The watch on one process of a run.

    While a step is under way, only its end is progress. At other times the loop's own code may
    validate or fill a cache for hours, so any movement of its stack counts too.
    """

    def __init__(self, minutes: float, must_stop: Callable[[], object]) -> None:
        self.is_in_step = False
        self.has_advanced = False
        self._seconds, self._must_stop = 60 * minutes, must_stop
        self._tick = min(self._seconds / 10, 1)

    def start(self, folder: Path, rank: int, cleanup: ExitStack) -> None:
        """Watch the calling thread until `cleanup` closes."""
        stacks = folder / f".stacks-{rank}.txt"
        cleanup.callback(stacks.unlink, missing_ok=True)
        # A signal handler may not open a file, so it is opened now, and named after a hang.
        faulthandler.register(_DUMP_SIGNAL, cleanup.enter_context(stacks.open("w")))
        cleanup.callback(faulthandler.unregister, _DUMP_SIGNAL)
        command = [sys.executable, "-P", __file__, *map(str, (stacks, rank, self._seconds))]
        watcher = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)
        cleanup.enter_context(watcher)
        cleanup.callback(watcher.kill)
        ended = threading.Event()
        cleanup.callback(ended.set)
        watched = (threading.get_ident(), watcher.stdin, ended)
        threading.Thread(target=self._report, args=watched, name="watchdog", daemon=True).start()

    def _report(self, thread: int, pipe: IO[bytes], ended: threading.Event) -> None:
        before, idle, longest = None, 0.0, 0.0
        with suppress(OSError, ValueError, KeyError):  # The run may end at any moment.
            while not ended.wait(self._tick):
                frames = traceback.walk_stack(sys._current_frames()[thread])
                stack = [(frame.f_code, line) for frame, line in frames]
                idle += self._tick
                if self.has_advanced or (stack != before and not self.is_in_step):
                    self.has_advanced, longest, idle = False, max(longest, idle), 0.0
                    pipe.write(_ALIVE)
                elif self.is_in_step and self._must_stop():
                    pipe.write(_GIVE_UP * (idle > max(_SECONDS_TO_STOP, 3 * longest)))
                before = stack


def _watch(stacks: Path, rank: int, seconds: float) -> None:
    parent, tick, idle = psutil.Process().parent(), min(seconds / 10, 1), 0.0
    assert parent
    while idle < seconds:
        if select.select([0], [], [], tick)[0]:
            if not (news := os.read(0, 1024)):
                return
            if _GIVE_UP in news:
                break
            idle = 0.0
        elif os.getppid() != parent.pid:  # Its loader workers may hold the pipe open.
            return
        elif parent.status() != psutil.STATUS_STOPPED:
            idle += tick
    parent.send_signal(_DUMP_SIGNAL)
    kept = stacks.with_name(f"hang-{time.strftime('%Y%m%d-%H%M%S')}-process-{rank}.txt")
    with suppress(OSError):
        stacks.rename(kept)
    # All processes time out together. Each needs a moment to write, and only one need speak.
    time.sleep(4 if rank else 2)
    if parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
        problem = f"process {rank} made no progress for {idle / 60:.3g} minutes"
        advice = "If it is only slow, raise --timeout_minutes"
        print(f"error: {problem}; its stacks are in {kept}. {advice}", file=sys.stderr, flush=True)
        # A stopped worker would outlive its parent, and keep the run folder locked.
        for process in [parent, *parent.children(recursive=True)]:
            if process.pid != os.getpid():
                with suppress(psutil.Error):
                    process.kill()


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    with suppress(psutil.NoSuchProcess):
        _watch(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))

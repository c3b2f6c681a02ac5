"""Training with the default threads, while other programs keep the cores busy and while none do."""

import dataclasses
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.speed import Bench, Row
from benchmarks.speed.turns import Work, started
from toolkit.distributed import cores_per_process

_DEMO = Work("ftr", {"lama": True}, trains=True, on_cpu=True)
# How long libgomp's threads spin, where nothing says otherwise.
_OPENMPS_OWN = {"GOMP_SPINCOUNT": "300000"}


@contextmanager
def busy_cores() -> Iterator[None]:
    command = [sys.executable, "-c", "while True: pass"]
    programs = [subprocess.Popen(command) for _ in range(cores_per_process())]
    try:
        yield
    finally:
        for program in programs:
            program.kill()
            program.wait()


def threads(_: Bench) -> Iterator[Row]:
    spinning = dataclasses.replace(_DEMO, environment=_OPENMPS_OWN)
    # Long turns, since how the scheduler places the threads changes from second to second.
    with started(_DEMO, _DEMO.changed(threads=1), spinning, seconds=3) as time_them:
        idle, _, idle_spinning = (timing.ms for timing in time_them())
        with busy_cores():
            busy, single, busy_spinning = (timing.ms for timing in time_them())
    yield Row(
        "A small LaMa's step on busy cores, against one thread",
        f"{busy:,.0f} ms against {single:,.0f}: {busy / single:.2f}×; "
        f"{busy_spinning / single:.2f}× with OpenMP's own spinning",
        "at most 1.3×",
        busy <= 1.3 * single,
    )
    yield Row(
        "The same on idle cores, against OpenMP's own spinning",
        f"{idle:,.0f} ms against {idle_spinning:,.0f}: {idle / idle_spinning:.2f}×",
        "under 1.1×",
        idle < 1.1 * idle_spinning,
    )

"""Running a plan in real processes, forked from ones that have done the slow imports."""

import glob
import multiprocessing
import multiprocessing.connection
import os
import runpy
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from toolkit.check.observer import Recorder
from toolkit.check.trace import Plan, Trace
from toolkit.check.working_folder import make_working_folder
from toolkit.distributed import processes
from toolkit.distributed.launching import free_port
from toolkit.errors import exit_on_user_error

_TAIL_LINES = 12


@dataclass
class Launch:
    plan: Plan
    traces: list[Trace]
    """By rank."""
    failure: str | None
    """The end of the output of a process that failed."""


def preload(libraries: Iterable[str]) -> None:
    """Name the libraries that a second interpreter imports once, for all launches but the first.

    Like a real relaunch it has another hash seed, which changes the order of a set of strings.
    """
    modules = [__name__, "torch._dynamo", "torch.utils.tensorboard", *libraries]
    multiprocessing.set_forkserver_preload(modules)


def launch(plan: Plan, timeout: float) -> Launch:
    """Run `plan` to its end, launching again after each kill. The first launch has `timeout=0`."""
    (plan.folder / "dir").mkdir(parents=True)
    make_working_folder(plan)
    killed: dict[str, int] = {}
    while True:
        failure = _run_processes(plan, bool(killed), timeout)
        traces = [Trace.read(plan.trace_file(rank)) for rank in range(plan.processes)]
        if traces[0].killed == killed:
            return Launch(plan, traces, failure)
        killed = traces[0].killed


def _run_processes(plan: Plan, resumes: bool, timeout: float) -> str | None:
    context = multiprocessing.get_context("forkserver" if timeout else "fork")
    environment = dict(os.environ)
    if plan.processes > 1:
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        environment |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(plan.processes))
    children = [
        context.Process(target=_run_script, args=(plan, rank, resumes, environment))  # type: ignore[attr-defined]
        for rank in range(plan.processes)
    ]
    sys.stdout.flush()
    try:
        for child in children:
            child.start()
        while running := [child.sentinel for child in children if child.is_alive()]:
            if any(child.exitcode for child in children):
                break
            if not multiprocessing.connection.wait(running, timeout or None):
                return f"It hung for {timeout:.0f} s. Every process must make the same calls."
        for rank, child in enumerate(children):
            if child.exitcode:
                return _last_words(plan.output_file(rank), child.exitcode)
        return None
    finally:
        for child in children:
            if child.pid:
                child.kill()
                child.join()


def _last_words(output: Path, status: int) -> str:
    lines = output.read_text(errors="replace").strip().splitlines()
    errors = [line.partition("error: ")[2] for line in lines[-_TAIL_LINES:] if "error: " in line]
    if status == 2 and errors:
        return errors[-1]
    return "\n".join([f"It ended with status {status}:", *lines[-_TAIL_LINES:]])


def _run_script(plan: Plan, rank: int, resumes: bool, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    if plan.processes > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    with plan.output_file(rank).open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.stdout = sys.stderr = os.fdopen(1, "w", buffering=1)
    os.setsid()  # Ctrl-C is for the checking process, which then ends this one.
    processes.die_with_parent()
    multiprocessing.set_start_method("fork", force=True)
    # A fork copies these generators, which a new process would seed from the system.
    np.random.seed()
    torch.seed()
    Recorder(plan).install()
    fresh = str(plan.folder / "dir")
    sys.argv = [str(plan.script), *(flag.replace("{dir}", fresh) for flag in plan.flags)]
    for flag in (flag.replace("{dir}", fresh) for flag in plan.resume_with if resumes):
        sys.argv.append(max(glob.glob(flag), key=os.path.getmtime, default=flag))  # noqa: PTH207
    sys.path.insert(0, str(plan.script.parent))
    with exit_on_user_error():
        runpy.run_path(str(plan.script), run_name="__main__")

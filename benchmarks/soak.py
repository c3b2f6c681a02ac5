"""Kill a run at random moments, and compare it with one that was left alone.

    python -m benchmarks.soak ftr --kills 100 [--processes 2] [-- RECIPE'S FLAGS]
    python -m benchmarks.soak ftr --faults 50 [--processes 2]

Four kills in five are SIGKILL to every process, and the fifth is SIGTERM to one. When a run
finishes before the count is reached, it is compared and another begins.

With `--faults`, one command with `--restarts` and `--mirror` must outlive that many kills,
exceptions, hangs and deletions of its folder. Its restarts are forked, to spare the imports.
"""

import argparse
import importlib
import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path
from subprocess import TimeoutExpired
from types import SimpleNamespace

from toolkit import Run, launch, newest_checkpoint
from toolkit.checkpoint import read_results, run_folder
from toolkit.checkpoint.storage import weights_id
from toolkit.distributed.launching import free_port
from toolkit.unattended import supervisor

_OFTEN = "--threads 1 --log_every 1 --keep 2"
# Short, and saving or validating often, so that many kills land there.
RUNS = {
    "ftr": "--steps 30 --batch_size 2 --size 64 --crop 0 --val_size 64 --transformer.size 32 "
    "--stages.lama.steps 30 --stages.tsr.steps 30 --stages.ssu.steps 30 --mix_start 5 --mix_end 20 "
    "--save_every 1 --validate_every 10",
    "tracker": "--steps 40 --batch_size 4 --save_every 1 --validate_every 20",
    "policy": "--steps 8000 --network.memory gru --save_every 1 --validate_every 2000 --tasks 4",
    "segmentation": "--steps 40 --batch_size 2 --save_every 1 --validate_every 20",
}
_CONTEXT = multiprocessing.get_context("forkserver")
# What differs between any two runs.
_INCIDENTAL = ("checkpoint", "fps")


FAULTS = ("kill", "kill", "exception", "hang", "deletion")
_PLAN = "SOAK_PLAN"


def _inject(plan: Path, folder: Path) -> None:
    """Have each step act, once, on a file in `plan` that is named after it and this process."""
    save_if_due = Run.save_if_due

    def faulty(run: Run) -> None:
        save_if_due(run)
        place = run.folder.name if run_folder.is_stage(run.folder) else "last"
        path = plan / f"{place}-{run.clock.step}-{run.accelerator.process_index}"
        if not path.exists():
            return
        fault = path.read_text()
        path.unlink()
        time.sleep(random.uniform(0, 0.05))  # The save and its upload are under way.
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "exception":
            raise RuntimeError("an injected fault")
        elif fault == "hang":
            time.sleep(3600)
        else:
            shutil.rmtree(folder.rename(folder.with_name("deleted")), ignore_errors=True)

    Run.save_if_due = faulty


class _Forked:
    """A stand-in for the `Popen` with which a supervisor runs the program again."""

    def __init__(self, *arguments: object) -> None:
        self._child = multiprocessing.get_context("fork").Process(None, _process, None, arguments)
        self._child.start()
        self.kill = self._child.kill

    def poll(self) -> int | None:
        return self._child.exitcode

    def wait(self, seconds: float | None = None) -> int | None:
        self._child.join(seconds)
        return self._child.exitcode


def _process(name: str, flags: list[str], environment: dict[str, str], log: Path) -> None:
    os.environ.update(environment)
    if _PLAN in os.environ and supervisor.is_supervised():
        _inject(Path(os.environ[_PLAN]), log.with_suffix(""))
    elif _PLAN in os.environ:
        supervisor.subprocess = SimpleNamespace(
            Popen=lambda _, env: _Forked(name, flags, env, log), TimeoutExpired=TimeoutExpired
        )
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    recipe = importlib.import_module(f"recipes.{name}")
    launch(recipe.train, recipe.Config, flags)


def run_for(seconds: float | None, number: int, run: Path, arguments: argparse.Namespace) -> bool:
    """Launch, and send the signal after so long. Returns whether it was in time."""
    count, log = arguments.processes, run.with_suffix(".log")
    flags = [*f"{_OFTEN} {RUNS[arguments.recipe]}".split(), *arguments.flags, "--path", str(run)]
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": count}
    processes = []
    for rank in range(count):
        own = {**meeting, "LOCAL_WORLD_SIZE": count, "RANK": rank, "LOCAL_RANK": rank}
        environment = {key: str(value) for key, value in own.items() if count > 1}
        environment |= {_PLAN: str(run.with_name("plan"))} if "--restarts" in flags else {}
        processes.append(
            _CONTEXT.Process(None, _process, None, (arguments.recipe, flags, environment, log))
        )
        processes[-1].start()
    is_in_time = not wait([one.sentinel for one in processes], seconds)
    if is_in_time:
        for one in processes if number == signal.SIGKILL else [random.choice(processes)]:
            os.kill(one.pid, number)
        wait([one.sentinel for one in processes])
    for one in processes:
        one.join(5 if is_in_time else None)
        one.kill()  # As a launcher would, once another has ended.
        one.join()
    if not is_in_time and any(one.exitcode for one in processes):
        sys.exit(f"the run failed:\n{log.read_text()[-3000:]}")
    return is_in_time


def outcome(run: Path) -> list[object]:
    """The weights' checksums, every logged value, and the results, of the run and its stages."""
    return [
        (
            weights_id(newest_checkpoint(folder)),
            (folder / run_folder.METRICS).read_text(),
            _essential(read_results(folder)),
        )
        for folder in (run, *sorted(run.glob("stages/*")))
    ]


def _essential(value: object) -> object:
    if isinstance(value, dict):
        return {key: _essential(one) for key, one in value.items() if key not in _INCIDENTAL}
    return list(map(_essential, value)) if isinstance(value, list) else value


def soak(arguments: argparse.Namespace, scratch: Path) -> None:
    run_for(None, 0, scratch / "calm", arguments)
    start = time.monotonic()
    run_for(None, 0, scratch / "again", arguments)  # With the imports done and the caches warm.
    longest, expected = (time.monotonic() - start) / 4, outcome(scratch / "calm")
    kills: Counter[str] = Counter()
    runs = 0
    while kills.total() < arguments.kills:
        runs += 1
        run, patience = scratch / f"stormy-{runs}", longest
        while kills.total() < arguments.kills and not run_folder.is_finished(run):
            number = signal.SIGKILL if random.random() < 0.8 else signal.SIGTERM
            if run_for(random.uniform(0, patience), number, run, arguments):
                is_saving = any(run.rglob(".partial-step-*"))
                kills[number.name + " while saving" * is_saving] += 1
            patience *= 1.05  # So that even a long last test is reached.
        run_for(None, 0, run, arguments)
        if outcome(run) != expected:
            sys.exit(f"{run} differs from {scratch / 'calm'}")
    told = ", ".join(f"{count} {kind}" for kind, count in sorted(kills.items()))
    print(f"{arguments.recipe}: {told}, over {runs} runs. Each has the undisturbed run's bits.")


def survive(arguments: argparse.Namespace, scratch: Path) -> None:
    calm, run, plan = scratch / "calm", scratch / "stormy", scratch / "plan"
    run_for(None, 0, calm, arguments)
    places = [
        f"{name}-{json.loads(line)['step']}"
        for name, folder in [("last", calm), *((one.name, one) for one in calm.glob("stages/*"))]
        for line in (folder / run_folder.METRICS).read_text().splitlines()[:-1]
    ]
    plan.mkdir()
    faults = list(itertools.islice(itertools.cycle(FAULTS), arguments.faults))
    for place, fault in zip(random.sample(places, len(faults)), faults, strict=True):
        (plan / f"{place}-{random.randrange(arguments.processes)}").write_text(fault)
    unattended = f"--restarts {len(faults)} --timeout_minutes 0.3 --mirror {scratch / 'mirror'}"
    arguments.flags += unattended.split()
    run_for(None, 0, run, arguments)
    if any(plan.iterdir()) or outcome(run) != outcome(calm):
        sys.exit(f"{run} differs from {calm}, or a fault of {plan} did not happen")
    told = ", ".join(f"{count} {kind}s" for kind, count in Counter(faults).items())
    print(f"{arguments.recipe}: one command outlived {told}, with the undisturbed run's bits.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recipe", choices=RUNS)
    parser.add_argument("flags", nargs="*", help="more of the recipe's flags, after --")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--faults", type=int)
    parser.add_argument("--processes", type=int, default=1)
    arguments = parser.parse_intermixed_args()
    _CONTEXT.set_forkserver_preload(
        [f"recipes.{arguments.recipe}", "torch._dynamo", "torch.utils.tensorboard"]
    )
    # Kept if a run differs.
    scratch = Path(tempfile.mkdtemp(prefix="soak-"))
    (survive if arguments.faults else soak)(arguments, scratch)
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()

"""Kill a run at random moments, and compare it with one that was left alone.

    python -m benchmarks.soak ftr --kills 100 [--processes 2] [-- RECIPE'S FLAGS]

Four kills in five are SIGKILL to every process, and the fifth is SIGTERM to one. When a run
finishes before the count is reached, it is compared and another begins.
"""

import argparse
import importlib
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

from toolkit import launch, newest_checkpoint
from toolkit.checkpoint import read_results, run_folder
from toolkit.checkpoint.storage import weights_id
from toolkit.distributed.launching import free_port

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


def _process(name: str, flags: list[str], environment: dict[str, str], log: Path) -> None:
    os.environ.update(environment)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recipe", choices=RUNS)
    parser.add_argument("flags", nargs="*", help="more of the recipe's flags, after --")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--processes", type=int, default=1)
    arguments = parser.parse_intermixed_args()
    _CONTEXT.set_forkserver_preload(
        [f"recipes.{arguments.recipe}", "torch._dynamo", "torch.utils.tensorboard"]
    )
    # Kept if a run differs.
    scratch = Path(tempfile.mkdtemp(prefix="soak-"))
    soak(arguments, scratch)
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()

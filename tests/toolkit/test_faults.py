"""What goes wrong in the middle of a run, on real processes."""

import os
import resource
import signal
import time
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.harness import in_processes
from toolkit import Run, RunConfig, distributed, launch
from toolkit.checkpoint.discovery import checkpoints_in_run, step_of, verified

NOBODY = 65534


def train_with(fault, *flags):
    """A bare loop that calls `fault(run)` in each step, and adds what it returns to the loss."""

    def train(config):
        with Run(config) as run:
            model = nn.Linear(100, 100)
            clock = run.resume(model=model)
            for _ in run.batches(range(100), getattr(fault, "transform", None)):
                clock.tick()
                run.log({"loss": 1.0, "penalty": fault(run) or 0.0})
                run.save_if_due()

    launch(train, RunConfig, ["--path", "run", "--batch_size", "2", *map(str, flags)])


def saved_steps():
    return [step_of(one) for one in verified(checkpoints_in_run(Path("run")))]


def assert_one_error(outcome, *words, status=2):
    assert outcome.codes[0] == status, outcome.output
    (line,) = (line for line in outcome.output.splitlines() if line.startswith("error:"))
    assert all(word in line for word in words), line
    assert "Traceback" not in outcome.output


def two_interrupts(run):
    for _ in range(2 * (run.clock.step == 3)):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.6)


def test_a_second_interrupt_stops_at_once():
    stopped = in_processes(1, train_with, two_interrupts, "--save_every", 2)
    assert (stopped.codes, saved_steps()) == ([130], [2])
    assert "stopped at once" in stopped.output
    assert "Traceback" not in stopped.output


def ten_minutes_a_step(run):
    """On the last process's clocks alone."""
    if distributed.rank() == distributed.world_size() - 1:
        wall, steady = time.time, time.monotonic
        time.time, time.monotonic = lambda: wall() + 600, lambda: steady() + 600


def test_the_time_limit_stops_all_with_a_step_to_spare_and_starts_anew_each_launch():
    for step in (10, 20):
        stopped = in_processes(2, train_with, ten_minutes_a_step, "--max_hours", 2).stopped()
        assert f"max_hours: saved step {step}. Run the same command" in stopped.output
    assert saved_steps() == [10, 20]


def test_saves_can_be_spaced_by_minutes():
    flags = ("--save_minutes", 25, "--steps", 8, "--keep", 0)
    in_processes(2, train_with, ten_minutes_a_step, *flags).succeeded()
    assert saved_steps() == [3, 6, 8]


def after_one_save(run):
    if run.clock.step == 3:
        run._saver.wait()
    return run.clock.step == 3


def little_room(run):
    if after_one_save(run):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def read_only(run):
    if after_one_save(run):
        Path().chmod(0o755)
        for folder in ("run", "run/checkpoints"):
            Path(folder).chmod(0o555)
        if os.getuid() == 0:
            os.setuid(NOBODY)


@pytest.mark.parametrize(
    ("fault", "count", "flags", "cause"),
    [
        (little_room, 2, ("--log_every", 0), "File too large"),
        (read_only, 1, ("--log_every", 0), "Permission denied"),
        (read_only, 1, ("--log_every", 4), "Permission denied"),
    ],
)
def test_a_save_that_cannot_be_written_leaves_the_earlier_one(fault, count, flags, cause):
    failed = in_processes(count, train_with, fault, "--save_every", 2, "--keep", 1, *flags)
    for folder in ("run", "run/checkpoints"):
        Path(folder).chmod(0o755)
    assert_one_error(failed, cause, "Earlier checkpoints are intact")
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-00000002"]
    assert saved_steps() == [2]


def infinite_on_the_second_process(run):
    return torch.tensor(torch.inf if (run.clock.step, distributed.rank()) == (3, 1) else 0)


def named(item, draw):
    draw.names.append(f"photo-{draw.position}.jpg")
    return item


infinite_on_the_second_process.transform = named


def test_a_loss_that_is_not_finite_is_named_with_its_samples_and_never_saved():
    failed = in_processes(2, train_with, infinite_on_the_second_process, "--save_every", 1)
    assert_one_error(failed, "penalty became inf at step 3, on photo-4.jpg, photo-5.jpg.")
    assert saved_steps() == [1, 2]


def too_large(_):
    torch.empty(2**60, dtype=torch.uint8)


def test_running_out_of_memory_names_the_flags_that_help():
    failed = in_processes(1, train_with, too_large)
    assert_one_error(failed, "out of memory", "--accumulate", "--precision", "--batch_size")


def nothing(_):
    return None


def dying(item, draw):
    if draw.step == 4:
        os.kill(os.getpid(), signal.SIGKILL)
    return item


nothing.transform = dying


def test_a_killed_loader_worker_is_named_and_nothing_hangs():
    failed = in_processes(1, train_with, nothing, "--workers", 2, timeout=60)
    assert_one_error(failed, "a loader worker died", "--workers", status=1)

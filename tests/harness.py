"""Real processes for tests, forked from a server that has done the slow imports once."""

import json
import multiprocessing
import multiprocessing.connection
import os
import pickle
import runpy
import signal
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

from toolkit import newest_checkpoint
from toolkit.distributed.launching import free_port

ROOT = Path(__file__).parent.parent
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *("torch", "torch._dynamo", "torch.utils.tensorboard", "accelerate", "datasets"),
        *("av", "matplotlib.figure", "timm"),
        *("cv2", "monai", "pytest", "skimage.feature._canny", "skimage.metrics.simple_metrics"),
    ]
)


@dataclass
class Outcome:
    codes: list[int]
    outputs: list[str]
    values: list

    @property
    def output(self):
        return "".join(self.outputs)

    def succeeded(self):
        assert self.codes == [0] * len(self.codes), self.output
        return self

    def stopped(self):
        """The first process to leave ends the others, as a launcher would."""
        assert 75 in self.codes and set(self.codes) <= {75, -signal.SIGKILL}, self.output
        return self


@dataclass
class Fault:
    """A signal that one process sends itself, once `step` of `recipe` (by default any) is taken."""

    step: int
    while_saving: bool = False
    recipe: str | None = None
    signal: int = signal.SIGKILL
    rank: int = 0

    def arm(self):
        from toolkit import Run

        save_if_due, save = Run.save_if_due, torch.save

        def save_half(state, file):
            save(state, file)
            file.truncate(file.tell() // 2)
            os.kill(os.getpid(), self.signal)

        def faulty(run):
            is_time = run.clock.step >= self.step and self.recipe in (None, run.config.recipe)
            if is_time:
                run.wait_for_save()  # So that which checkpoints exist does not depend on timing.
            if is_time and run.accelerator.process_index == self.rank:
                if self.while_saving:
                    torch.save = save_half
                else:
                    os.kill(os.getpid(), self.signal)
            save_if_due(run)

        Run.save_if_due = faulty


def _has_gpus():
    return os.environ.get("CUDA_VISIBLE_DEVICES") != ""


def in_processes(count, function, *arguments, timeout=600):
    """Call a module-level function in `count` processes, set up as torchrun would.

    Like a launcher, it kills the rest when one fails.
    """
    shared = dict(os.environ)
    # The fork server may have asked CUDA for its devices while they were hidden.
    context = multiprocessing.get_context("spawn") if _has_gpus() else _CONTEXT
    if count > 1:
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    with tempfile.TemporaryDirectory() as scratch:
        stems = [Path(scratch, str(rank)) for rank in range(count)]
        children = []
        for rank, stem in enumerate(stems):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if count > 1 else {}
            stem.touch()
            work = (shared | own, Path.cwd(), stem, function, arguments)
            children.append(context.Process(target=_child, args=work))
            children[-1].start()
        try:
            running = children
            while running and not any(child.exitcode for child in children):
                ended = multiprocessing.connection.wait([one.sentinel for one in running], timeout)
                assert ended, "timed out:\n" + stems[0].read_text()
                running = [child for child in running if child.is_alive()]
        finally:
            for child in children:
                child.kill()
                child.join()
        results = [stem.with_suffix(".value") for stem in stems]
        return Outcome(
            [child.exitcode for child in children],
            [stem.read_text() for stem in stems],
            [pickle.loads(path.read_bytes()) if path.exists() else None for path in results],
        )


def _child(environment, folder, stem, function, arguments):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    multiprocessing.set_start_method("fork", force=True)
    with stem.open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    stem.with_suffix(".value").write_bytes(pickle.dumps(function(*arguments)))


def _run_script(script, flags, fault):
    if fault:
        fault.arm()
    sys.argv = [script, *flags]
    runpy.run_path(script, run_name="__main__")


def run_script(script, *flags, processes=1, fault=None):
    """Run a recipe, named from the project's root, as its command line would."""
    return in_processes(processes, _run_script, str(ROOT / script), list(map(str, flags)), fault)


def final_weights(run):
    folder = newest_checkpoint(run)
    return {
        f"{path.stem}.{key}": tensor
        for path in sorted(folder.glob("*.safetensors"))
        for key, tensor in load_file(path).items()
    }


def assert_same_weights(run, other):
    expected = final_weights(other)
    assert expected
    torch.testing.assert_close(final_weights(run), expected, rtol=0, atol=0)


def metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def results(run):
    return json.loads(Path(run, "results.json").read_text())


class Trap:
    """Unpickling it would make a folder called `sprung`."""

    def __reduce__(self):
        return os.mkdir, ("sprung",)

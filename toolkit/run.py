"""One launch of a recipe: its folder, devices, clock, logs and checkpoints."""

import dataclasses
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Generic, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from toolkit import checkpoints, devices, files, loader, processes, run_folder, saving, settings
from toolkit.batch_norm import synchronise_batch_norms
from toolkit.clock import Clock
from toolkit.config import Config, to_yaml
from toolkit.errors import Stopped, UserError, require, say
from toolkit.loader import Collate, Indexable, Transform
from toolkit.logs import Logs, summarise
from toolkit.loss_window import LossWindow
from toolkit.metrics import Evaluation, format_values
from toolkit.seeding import seed_globals
from toolkit.state import TrainingState
from toolkit.tuning import GraphedStep, Step

# Reading a loss waits for the device, so a GPU is asked only this often, and before each save.
_STEPS_BETWEEN_DEVICE_READS = 10


class Run(Generic[Config]):
    """The context that a training loop runs in. It never calls back into the loop.

    `data` holds a fingerprint for each data setting, and a resume is refused if one has changed.
    `best` is the validation metric that picks the best checkpoint.
    Every process must make the same calls, except to `picture`.
    """

    def __init__(
        self,
        config: Config,
        *,
        data: Mapping[str, str] | None = None,
        best: str | None = None,
        better: Literal["higher", "lower"] = "higher",
    ) -> None:
        settings.check(config)
        self.config = config
        self.folder = config.folder
        self.accelerator = devices.make_accelerator(config)
        self.device: torch.device = self.accelerator.device
        self.clock = Clock(config.batch_size)
        self.checkpoint: Path | None = None
        """The checkpoint whose weights were last loaded or saved."""
        self._data = dict(data or {})
        self._saver = saving.Saver(self.folder, best, 1 if better == "higher" else -1)
        self._logs = Logs(self.folder) if self.accelerator.is_main_process else None
        self._losses = LossWindow()
        self._state = TrainingState({})
        self._stop = processes.StopRequest()
        self._cleanup = ExitStack()
        self._trains = config.mode == "train"
        self._window_start = (time.perf_counter(), 0)

    # Opening and closing

    def __enter__(self) -> "Run[Config]":
        with ExitStack() as self._cleanup:
            count = self.accelerator.num_processes
            if self._trains:
                loader.check_batch_size(self.config.batch_size, self.config.accumulate, count)
            self.config, self.checkpoint = processes.on_main(self._open_folder)
            require(
                all(processes.gather(self.folder.is_dir())),
                f"{self.folder} must be on a file system that all machines share",
            )
            if self._logs:
                self._cleanup.callback(self._logs.close)
            self._cleanup.callback(self._saver.close)
            devices.configure_kernels(self.config)
            seed_globals(self.config.seed, "initial weights")
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._cleanup.__exit__(*exception)
        if isinstance(exception[1], torch.OutOfMemoryError):
            raise UserError(
                f"out of memory on {self.device} at step {self.clock.step}. Raise --accumulate, "
                "use --precision bf16, or start a run with a smaller --batch_size or input size"
            ) from None

    def _open_folder(self) -> tuple[Config, Path | None]:
        config, count = self.config, self.accelerator.num_processes
        run_folder.check_usable(config)
        self._cleanup.enter_context(run_folder.locked(self.folder))
        inherited = run_folder.inherit(config, devices.cores_per_process(), count)
        config = dataclasses.replace(config, **inherited)  # type: ignore[arg-type]
        start, changes = None, []
        if self._trains:
            changes = run_folder.review_changes(config, self._data, count)
            start = saving.starting_checkpoint(config)
            run_folder.write(config, self._data, count)
        precision = self.accelerator.mixed_precision.replace("no", "fp32")
        if not run_folder.is_stage(self.folder):  # A stage's settings were shown with its run's.
            say(to_yaml(config).rstrip())
        say(f"\n{config.mode} in {self.folder}")
        say(f"{count} × {self.device.type}, {config.threads} threads each, {precision}")
        for change in changes:
            say(f"changed {change}")
        return config, start

    # Getting ready

    @property
    def is_fresh(self) -> bool:
        """Whether no checkpoint will supply the weights, so that `init` and the like apply."""
        if self._trains:
            return self.checkpoint is None
        return not self.config.resume and not checkpoints.in_run(self.folder)

    @property
    def schedule_steps(self) -> int:
        return self.config.schedule_steps or self.config.steps

    @property
    def workers(self) -> int:
        given = self.config.workers
        return devices.default_workers(self.device) if given is None else given

    @property
    def memory_format(self) -> torch.memory_format:
        """The layout for a 2-D convolutional network and its inputs."""
        return torch.contiguous_format if self.config.plain else torch.channels_last

    @property
    def offsets(self) -> list[int]:
        """Where this process's samples lie in each global batch, in rising order."""
        batch_size, accumulate = self.config.batch_size, self.config.accumulate
        return loader.own_offsets(batch_size, accumulate, processes.rank(), processes.count())

    def prepare(self, *objects: Any) -> Any:
        """`accelerator.prepare`, with batch norm synchronised across the processes."""
        for one in objects:
            if isinstance(one, nn.Module) and self.accelerator.num_processes > 1:
                synchronise_batch_norms(one)
        return self.accelerator.prepare(*objects)

    @property
    def is_tuned(self) -> bool:
        """Whether to use the forms of layers that are faster on a GPU."""
        return self.device.type == "cuda" and not self.config.plain

    @property
    def compiles(self) -> bool:
        return self.config.compile and not self.config.plain

    def graphed(self, step: Step, *optimizers: Any) -> Step:
        """With `compile`, `step(batch)` as a CUDA graph: on one GPU, and not in fp16."""
        is_alone = self.is_tuned and processes.count() == 1
        if self.compiles and is_alone and self.accelerator.scaler is None:
            return GraphedStep(step, [one for one in optimizers if one])
        return step

    def start_at(self, step: int) -> None:
        """Before `resume`: where a fresh run's clock starts, for weights trained elsewhere."""
        samples = step * self.clock.batch_size
        self.clock.load_state_dict({"step": step, "samples": samples, "epoch": 0})

    def resume(self, **objects: Any) -> Clock:
        """Name what a checkpoint holds, restore it if there is one, and return the clock."""
        self._state = TrainingState({**objects, "scaler": self.accelerator.scaler})
        # All Accelerators of a process share this number, and a nested run may have changed it.
        self.accelerator.gradient_accumulation_steps = self.config.accumulate
        say(summarise(self._state.modules))
        if not self._trains:
            return self.clock
        if self.checkpoint:
            manifest = files.read_json(self.checkpoint / checkpoints.MANIFEST)
            self._state.load(self.checkpoint)
            self.clock.load_state_dict(manifest["clock"])
            say(f"resuming at step {self.clock.step} from {self.checkpoint}")
        self._saver.start_from(self.checkpoint, self.clock.step)
        if self._logs:
            self._logs.rewind(self.clock.step)
        self._window_start = (time.perf_counter(), self.clock.samples)
        if not self.finished:
            self._cleanup.enter_context(self._stop)
        return self.clock

    # The loop

    @property
    def finished(self) -> bool:
        """Whether there is nothing left to train. In test mode, always."""
        return not self._trains or self.clock.step >= self.config.steps

    def batches(
        self,
        samples: Indexable,
        transform: Transform | None = None,
        collate: Collate = default_collate,
    ) -> Iterator[Any]:
        """The infinite loader under this run's settings, on its device, until `finished`."""
        if self.finished:
            return
        self.clock.epoch_size = len(samples)
        config, first = self.config, self.offsets[0]
        for batch in loader.infinite_loader(
            samples,
            self.clock,
            transform,
            seed=config.seed,
            accumulate=config.accumulate,
            workers=self.workers,
            device=self.device,
            collate=collate,
        ):
            # For dropout and the like.
            seed_globals(config.seed, "step", self.clock.samples + first)
            yield batch
            if self.finished:
                return

    def evaluation_batches(
        self,
        samples: Indexable,
        transform: Transform | None = None,
        batch_size: int = 1,
        collate: Collate = default_collate,
    ) -> Iterator[tuple[list[int], Any]]:
        """This process's `(indices, batch)` pairs of one pass. Gather with `Evaluation.gather`."""
        return loader.evaluation_loader(
            samples,
            transform,
            batch_size=batch_size,
            workers=self.workers,
            device=self.device,
            collate=collate,
        )

    def log(self, losses: Mapping[str, Tensor | float], **gauges: float) -> None:
        """After each tick: losses to average, and gauges (a rate, say) to log as they are."""
        clock, interval = self.clock, self.config.log_every
        self._losses.add(clock.step, losses)
        is_due = clock.every(interval) or (self.finished and interval > 0)
        must_wait = any(isinstance(one, Tensor) and not one.is_cpu for one in losses.values())
        patience = _STEPS_BETWEEN_DEVICE_READS if must_wait else 1
        latest = self._losses.read() if is_due or len(self._losses) >= patience else {}
        if self._logs:
            self._logs.show_progress(self.folder.name, clock.step, self.config.steps, latest)
        if is_due:
            (then, samples), now = self._window_start, time.perf_counter()
            self._window_start = (now, clock.samples)
            values = {**self._losses.take_means(), **gauges}
            if self._logs:
                self._logs.add_to_row("train", values, clock.state_dict())
                # Kept out of metrics.jsonl, which is then the same for any two equal runs.
                speed = {"samples_per_second": (clock.samples - samples) / (now - then)}
                self._logs.scalars("speed", speed, clock.step)

    @property
    def validation_due(self) -> bool:
        """At each interval, and at the last step."""
        interval = self.config.validate_every
        return interval > 0 and (self.clock.every(interval) or self.finished)

    def report(self, split: str, outcome: Evaluation | Mapping[str, float]) -> None:
        """Log means under `split`. Those of "val" are printed, and pick the best checkpoint."""
        means = outcome.means if isinstance(outcome, Evaluation) else outcome
        if self._logs:
            self._logs.add_to_row(split, means, self.clock.state_dict())
        if split != "val":
            return
        say(f"step {self.clock.step}: val {format_values(means)}")
        self._saver.consider(means, self.clock.step)

    def picture(self, name: str, picture: np.ndarray) -> Path | None:
        """Send a uint8 picture, grey or RGB, to TensorBoard and `samples/`. Main process only."""
        return self._logs.picture(name, picture, self.clock.step) if self._logs else None

    def save_if_due(self) -> None:
        """End a step: save at the interval, a new best or the end. On a signal, save and stop."""
        clock = self.clock
        # Agreeing on a stop takes a collective, so it waits for a step whose losses were read.
        signals = [] if len(self._losses) else processes.gather(self._stop.signal_name)
        signal_name = next(filter(None, signals), None)
        if signal_name or self.finished:
            self.save()
        elif self._saver.is_best(clock.step) or clock.every(self.config.save_every):
            # A CPU has no time to spare for writing meanwhile.
            self.save(wait=self.config.plain or self.device.type == "cpu")
        elif self._logs:
            self._logs.write_row()
        if signal_name:
            say(f"{signal_name}: saved step {clock.step}. Run the same command to go on.")
            raise Stopped

    def save(self, wait: bool = True) -> None:
        """Save now. Without `wait`, only the snapshot is taken now, and written meanwhile."""
        self._losses.read()
        if self._logs:
            self._logs.flush()
        manifest = {
            "recipe": self.config.recipe,
            "step": self.clock.step,
            "clock": self.clock.state_dict(),
            "data": self._data,
            "processes": self.accelerator.num_processes,
        }
        self._saver.begin(self._state, self.config, manifest)
        self.checkpoint = self._saver.folder_for(self.clock.step)
        if wait:
            self._saver.wait()

    # Testing

    def checkpoints_to_test(self, every: int = 0) -> Iterator[Path]:
        """Load each checkpoint that wants testing, in turn. Call `record_test` for each.

        After training that is the best one, unless it has results already. In test mode it is
        what `resume` names, thinned to multiples of `every`; else the best; else `init`.
        """
        if self._trains:
            self.save()
        self._stop.__exit__()
        if self._logs:
            self._logs.end_progress()
        if self.is_fresh and self.config.init and not self._trains:
            self.checkpoint = None
            yield Path(self.config.init)
            return
        for folder in processes.on_main(lambda: self._choose_tests(every)):
            manifest = files.read_json(folder / checkpoints.MANIFEST)
            require(
                all(other == manifest for other in processes.gather(manifest)),
                f"the processes see different checkpoints at {folder}",
            )
            self._state.load_weights(folder)
            self.checkpoint = folder
            self.clock = Clock(self.config.batch_size, step=manifest["step"])
            yield folder

    def _choose_tests(self, every: int) -> list[Path]:
        chosen = saving.checkpoints_to_test(self.config, every)
        if self._trains and run_folder.has_final_result(self.folder, chosen[0]):
            say(f"finished at step {self.clock.step}; {chosen[0]} is already tested")
            return []
        return chosen

    def record_test(
        self, evaluation: Evaluation, data: str | None = None, subject: str | None = None
    ) -> None:
        """Append to `results.json`. `data` and `subject` replace those names, where given."""
        config, step = self.config, self.clock.step
        checkpoint = subject or str(self.checkpoint or config.init)
        require(
            len(set(processes.gather((step, checkpoint)))) == 1,
            "the processes tested different checkpoints",
        )

        def write() -> None:
            assert self._logs
            tested = None if subject else self.checkpoint
            held_out = f"the validation part of {config.data or 'the built-in data'}"
            result = {
                **evaluation.means,
                "training_steps": step,
                "checkpoint": checkpoint,
                "weights": checkpoints.weights_id(tested) if tested else None,
                "data": data or config.val_data or held_out,
                "after_training": self._trains,
                "tasks": evaluation.tasks,
            }
            self._logs.scalars("test", evaluation.means, step)
            self._logs.flush()
            run_folder.add_result(self.folder, result)

        processes.on_main(write)
        headline = {key: value for key, value in evaluation.means.items() if "/" not in key}
        say(f"test of {checkpoint}: {format_values(headline)}")

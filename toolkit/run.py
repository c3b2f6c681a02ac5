"""One launch of a recipe: its folder, devices, clock, logs and checkpoints."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Generic, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from toolkit import files
from toolkit.checkpoint import run_folder
from toolkit.checkpoint.discovery import checkpoints_in_run
from toolkit.checkpoint.saver import Saver
from toolkit.checkpoint.state import TrainingState
from toolkit.checkpoint.storage import MANIFEST
from toolkit.checkpoint.testing import chosen_checkpoints, record_result
from toolkit.clock import Clock
from toolkit.config.run_config import Config
from toolkit.config.settings import check_settings
from toolkit.console import logger
from toolkit.data.loader import evaluation_loader, training_loader
from toolkit.data.sampling import Collate, Indexable, Transform, local_offsets
from toolkit.data.seeding import seed_globals, seed_globals_at
from toolkit.data.streams import Stream
from toolkit.distributed import processes
from toolkit.distributed.accelerator import accelerate_state, make_accelerator, set_accelerate_state
from toolkit.distributed.batch_norm import synchronise_batch_norms
from toolkit.distributed.devices import default_workers, describe_devices
from toolkit.distributed.notebooks import is_notebook_worker
from toolkit.errors import Stopped, UserError, stop_program
from toolkit.failures import explain
from toolkit.logs.loss_window import LossWindow, is_on_device
from toolkit.logs.throughput import Throughput, loader_advice
from toolkit.logs.writers import Logs, summarise
from toolkit.metrics import Evaluation, format_values
from toolkit.opening import open_run
from toolkit.performance.kernels import configure_kernels, fuse_attention
from toolkit.performance.options import Performance
from toolkit.stopping import StopRequest, time_limit_from

# Reading a loss waits for the device, so a GPU is asked only this often, and before each save.
_STEPS_BETWEEN_DEVICE_READS = 10


class Run(Generic[Config]):
    """The context that a training loop runs in. It never calls back into the loop.

    Entering it locks the run folder, checks and saves the config, and seeds the generators. Every
    process must make the same calls in the same order, except to `log_image`.

    Args:
        config: The settings. `run.config` is a copy with `threads` and `schedule_steps` set.
        data: A fingerprint for each data setting. A resume is refused if one has changed.
        best: The validation metric that picks the best checkpoint.
        better: Which way that metric improves.

    Example:
        with Run(config, best="error", better="lower") as run:
            model, optimizer = run.prepare(model, optimizer)
            clock = run.resume(model=model, optimizer=optimizer)
            for batch in run.batches(dataset):
                losses = update(model, optimizer, batch, run.accelerator)
                clock.tick()
                run.log(losses)
                run.save_if_due()
    """

    def __init__(
        self,
        config: Config,
        *,
        data: Mapping[str, str] | None = None,
        best: str | None = None,
        better: Literal["higher", "lower"] = "higher",
    ) -> None:
        check_settings(config)
        self.config = config
        self.folder = config.folder
        self._cleanup = ExitStack()
        # On exit, restore Accelerate's global state: an enclosing run's, or none in a notebook.
        self._cleanup.callback(set_accelerate_state, accelerate_state())
        self.accelerator = make_accelerator(config)
        self.device: torch.device = self.accelerator.device
        self.clock = Clock(config.batch_size)
        self.checkpoint: Path | None = None
        """The checkpoint whose weights were last loaded or saved."""
        self._data = dict(data or {})
        self._saver = Saver(self.folder, best, 1 if better == "higher" else -1)
        self._logs = Logs(self.folder) if self.accelerator.is_main_process else None
        self._losses, self._pace = LossWindow(), Throughput()
        self._state = TrainingState({})
        self._stop = StopRequest(config.max_hours)
        self._trains = config.mode == "train"
        self._sample_names: list[str] = []

    def __enter__(self) -> "Run[Config]":
        with self._cleanup as cleanup:
            cleanup.enter_context(time_limit_from(time.time()))
            self.config, self.checkpoint = open_run(self.config, self._data, cleanup)
            how = f"threads: {self.config.threads} each; {self.performance.precision}"
            logger.info(f"{describe_devices(self.device)} ({how})")
            if self._logs:
                cleanup.callback(self._logs.close)
            cleanup.callback(self._saver.close)
            configure_kernels(self.config)
            if not run_folder.is_stage(self.folder):
                cleanup.callback(fuse_attention, True)
            seed_globals(self.config.seed, "initial weights", device=self.device)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        try:
            self._cleanup.__exit__(type(error) if error else None, error, None)
        except OSError as closing_error:  # The logs are on the same full disk.
            error = error or closing_error
            if not isinstance(error, UserError) and not explain(error, self.folder):
                raise
        if advice := explain(error, self.folder):
            raise UserError(f"at step {self.clock.step}, {advice}") from None
        # `notebook_launcher` waits for ever for a worker that exits instead of returning.
        is_outermost = not run_folder.is_stage(self.folder)
        return isinstance(error, Stopped) and is_notebook_worker() and is_outermost

    # Getting ready

    @property
    def is_fresh(self) -> bool:
        """Whether no checkpoint will supply the weights, so that `init` and the like apply."""
        if self._trains:
            return self.checkpoint is None
        return not self.config.resume and not checkpoints_in_run(self.folder)

    @property
    def schedule_steps(self) -> int:
        """The length of the learning-rate schedule, which the run's first launch fixed."""
        return self.config.schedule_steps or self.config.steps

    @property
    def workers(self) -> int:
        """Loader workers for this process: `config.workers`, or the default for the device."""
        workers = self.config.workers
        return default_workers(self.device) if workers is None else workers

    @property
    def performance(self) -> Performance:
        """The fast forms that suit this run's device and settings."""
        precision = self.accelerator.mixed_precision.replace("no", "fp32")
        return Performance.for_run(self.config, self.device, precision)

    tuning = performance
    """An alias of `performance`."""

    @property
    def offsets(self) -> list[int]:
        """Where this process's samples lie in each global batch, in rising order."""
        batch_size, accumulate = self.config.batch_size, self.config.accumulate
        return local_offsets(batch_size, accumulate, processes.rank(), processes.world_size())

    def prepare(self, *objects: Any) -> Any:
        """`accelerator.prepare`, with Adam fused and batch norm synchronised across processes.

        Args:
            *objects: Networks and optimisers. They come back prepared, in the same order.
        """
        for item in objects:
            if isinstance(item, torch.optim.Optimizer):
                self.performance.fuse(item)
            elif isinstance(item, nn.Module) and self.accelerator.num_processes > 1:
                synchronise_batch_norms(item)
        return self.accelerator.prepare(*objects)

    def start_at(self, step: int) -> None:
        """Before `resume`: start a fresh run's clock at `step`, for weights trained elsewhere."""
        samples = step * self.clock.batch_size
        self.clock.load_state_dict({"step": step, "samples": samples, "epoch": 0})

    def resume(self, **objects: Any) -> Clock:
        """Name what a checkpoint holds, restore it if there is one, and return the clock.

        Args:
            **objects: Each network is saved as `NAME.safetensors`. Any other object needs
                `state_dict` and `load_state_dict`. A `None` is left out.
        """
        self._state = TrainingState({**objects, "scaler": self.accelerator.scaler})
        # All Accelerators of a process share this number, and a nested run may have changed it.
        self.accelerator.gradient_accumulation_steps = self.config.accumulate
        logger.info(summarise(self._state.modules))
        processes.on_main_process(
            lambda: self._logs.trackers.start(self.config) if self._logs else None
        )
        if not self._trains:
            return self.clock
        if self.checkpoint:
            manifest = files.read_json(self.checkpoint / MANIFEST)
            self._state.load(self.checkpoint)
            self.clock.load_state_dict(manifest["clock"])
            logger.info(f"resuming at step {self.clock.step} from {self.checkpoint}")
        self._saver.start_from(self.checkpoint, self.clock.step)
        if self._logs:
            self._logs.rewind(self.clock.step)
        self._pace.restart(self.clock.samples)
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
        samples: Indexable | Stream,
        transform: Transform | None = None,
        collate: Collate = default_collate,
    ) -> Iterator[Any]:
        """Yield this process's share of each batch, on the run's device, until `finished`.

        Args:
            samples: Anything with `len` and indexing, or a `Stream`.
            transform: `transform(item, draw)`, which takes its randomness from `draw.rng`.
            collate: Makes a batch of a list of samples.
        """
        if self.finished:
            return
        config, clock, workers, first = self.config, self.clock, self.workers, self.offsets[0]
        if isinstance(samples, Stream):
            self._state.add("stream", samples)
        else:
            clock.epoch_size = len(samples)
        loads = training_loader(samples, clock, transform, config, workers, self.device, collate)
        with closing(loads):
            for loaded in self._pace.timed(loads, loader_advice(workers)):
                # Seeded by position, so that dropout draws the same masks after a resume.
                seed_globals_at(config.seed, clock.samples + first, self.device)
                self._sample_names = loaded.names
                yield loaded.batch
                if self.finished:
                    return

    def evaluation_batches(
        self,
        samples: Indexable,
        transform: Transform | None = None,
        batch_size: int = 1,
        collate: Collate = default_collate,
    ) -> Iterator[tuple[list[int], Any]]:
        """Yield this process's `(indices, batch)` pairs, for one pass that sees each sample once.

        Merge the results with `Evaluation.gather`.

        Args:
            samples: Anything with `len` and indexing.
            transform: As for `batches`. Its draws are the same in every pass.
            batch_size: Samples per batch on one process. Nothing is padded.
            collate: Makes a batch of a list of samples.
        """
        return evaluation_loader(
            samples,
            transform,
            batch_size=batch_size,
            workers=self.workers,
            device=self.device,
            collate=collate,
        )

    def log(self, losses: Mapping[str, Tensor | float], **gauges: float) -> None:
        """Record a step's losses. Call it after each tick.

        Args:
            losses: Averaged over `log_every` steps and over the processes. One that is not finite
                stops the run before it can be saved.
            **gauges: Values to log as they are, such as `lr=lr`.
        """
        clock, interval = self.clock, self.config.log_every
        names = self._sample_names or [f"the samples drawn since step {clock.previous_step}"]
        self._losses.add(clock.step, losses, names)
        is_due = clock.every(interval) or (self.finished and interval > 0)
        patience = _STEPS_BETWEEN_DEVICE_READS if any(map(is_on_device, losses.values())) else 1
        latest = self._losses.read() if is_due or len(self._losses) >= patience else {}
        if is_due:
            means, speed = self._losses.take_means(), self._pace.read(clock.samples)
            if self._logs:
                self._logs.add_to_row("train", {**means, **gauges}, clock.state_dict())
                self._logs.add_speed(speed, clock.step)
        if self._logs:
            self._logs.show_progress(clock.step, self.config.steps, latest)

    @property
    def validation_due(self) -> bool:
        """Whether to validate now: every `validate_every` steps, and at the last step."""
        interval = self.config.validate_every
        return interval > 0 and (self.clock.every(interval) or self.finished)

    def report(self, split: str, outcome: Evaluation | Mapping[str, float]) -> None:
        """Log an evaluation's means.

        Args:
            split: Their prefix in the logs. Those of "val" are also printed, and pick the best
                checkpoint.
            outcome: An `Evaluation`, or the means by name.
        """
        means = outcome.means if isinstance(outcome, Evaluation) else outcome
        if self._logs:
            self._logs.add_to_row(split, means, self.clock.state_dict())
        if split != "val":
            return
        logger.info(f"step {self.clock.step}: val {format_values(means)}")
        self._saver.consider(means, self.clock.step)

    def log_image(self, name: str, image: np.ndarray) -> Path | None:
        """Send an image to TensorBoard and `samples/`. Only the main process does.

        Args:
            name: Its tag, such as "val/prediction".
            image: uint8, `[height, width]` or `[height, width, 3]`.
        """
        return self._logs.image(name, image, self.clock.step) if self._logs else None

    def picture(self, name: str, picture: np.ndarray) -> Path | None:
        """An alias of `log_image`."""
        return self.log_image(name, picture)

    def save_if_due(self) -> None:
        """End a step: save at an interval, a new best or the end. If asked to, save and stop."""
        clock, config, saver = self.clock, self.config, self._saver
        reason, is_overdue = None, False
        # The processes must agree to stop, which takes a collective and so a device sync. Do that
        # only on steps that have synced already, to read their losses.
        if not len(self._losses):
            reason = self._stop.reason()
            wants_save = reason or saver.has_failed or saver.is_older_than(config.save_minutes)
            if is_overdue := processes.any_process(wants_save):
                reason = next(filter(None, processes.all_gather(reason)), None)
        if reason or self.finished:
            self.save()
        elif is_overdue or saver.is_best(clock.step) or clock.every(config.save_every):
            self.save(wait=config.plain)
        elif self._logs:
            self._logs.write_row()
        if reason:
            if self._logs:
                self._logs.end_progress()
            logger.info(f"{reason}: saved step {clock.step}. Run the same command to go on.")
            stop_program()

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
        what `config.resume` names; else the best; else `config.init`.

        Args:
            every: Of many checkpoints, test only the one nearest each multiple of so many steps.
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
        for folder, step in chosen_checkpoints(self.config, every, self.clock.step):
            self._state.load_weights(folder)
            self.checkpoint, self.clock = folder, Clock(self.config.batch_size, step=step)
            yield folder

    def record_test(
        self, evaluation: Evaluation, data: str | None = None, subject: str | None = None
    ) -> None:
        """Append a test's outcome to `results.json`, and print its means.

        Args:
            evaluation: The outcome.
            data: What to call the test data, if not by the config's name for it.
            subject: What was tested, if not the checkpoint last loaded.
        """
        if self._logs:
            self._logs.scalars("test", evaluation.means, self.clock.step)
            self._logs.flush()
        tested = subject or self.checkpoint or str(self.config.init)
        record_result(self.config, evaluation, tested, self.clock.step, data)

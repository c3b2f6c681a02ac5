"""One launch of a recipe: its folder, devices, clock, logs and checkpoints."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torch import Tensor
from torch.utils.data import default_collate

from toolkit import files, pitfalls
from toolkit.checkpoint import run_folder
from toolkit.checkpoint.saver import Saver
from toolkit.checkpoint.shards import has_shards
from toolkit.checkpoint.state import TrainingState
from toolkit.checkpoint.storage import MANIFEST
from toolkit.checkpoint.testing import chosen_checkpoints, record_result
from toolkit.clock import Clock
from toolkit.config.run_config import Config
from toolkit.console import logger
from toolkit.data.iterables import DatasetStream, is_streamed, require_indexable
from toolkit.data.loader import evaluation_loader, for_micro_batches, training_loader
from toolkit.data.sampling import Collate, Indexable, Transform
from toolkit.data.seeding import seed_globals_at
from toolkit.data.streams import Stream
from toolkit.distributed import processes
from toolkit.distributed.notebooks import is_notebook_worker
from toolkit.errors import Stopped, UserError, require, stop_program
from toolkit.failures import explain
from toolkit.logs.loss_window import LossWindow, is_on_device
from toolkit.logs.throughput import Throughput, loader_advice
from toolkit.logs.writers import Logs, summarise
from toolkit.metrics import Evaluation, RepeatedIndex, format_values
from toolkit.run_context import RunContext
from toolkit.stopping import StopRequest

# Reading a loss waits for the device, so a GPU is asked only this often, and before each save.
_STEPS_BETWEEN_DEVICE_READS = 10


class Run(RunContext[Config]):
    """The context that a training loop runs in. It never calls back into the loop.

    Entering it locks the run folder, checks and saves the config, and seeds the generators. Every
    process must make the same calls in the same order, except to `log_image`.

    Args:
        config: The settings. `run.config` is a copy with `threads` and `schedule_steps` set.
        data: A `fingerprint` for each data setting. A resume is refused if one has changed.
        best: The validation metric that picks the best checkpoint.
        better: Which way that metric improves.
        epoch_size: The data's length, if `--epochs` must become steps before `batches` is called.
        accelerator_options: Further arguments for the `Accelerator`.
        ddp_options: Fields of Accelerate's `DistributedDataParallelKwargs`.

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
        epoch_size: int | None = None,
        accelerator_options: Mapping[str, Any] | None = None,
        ddp_options: Mapping[str, Any] | None = None,
    ) -> None:
        require(better in ("higher", "lower"), f"better must be higher or lower, not {better!r}")
        super().__init__(config, data, epoch_size, accelerator_options, ddp_options)
        self.clock = Clock(config.batch_size)
        self._saver = Saver(self.folder, best, 1 if better == "higher" else -1)
        self._logs = Logs(self.folder) if self.accelerator.is_main_process else None
        self._losses, self._pace = LossWindow(), Throughput()
        self._state = TrainingState({})
        self._stop = StopRequest(config.max_hours)
        self._watch = pitfalls.LoopWatch(best)
        self._sample_names: list[str] = []
        self._stopped_within: int | None = None
        """After an early stop, the `steps` that the run was to take. More let it go on."""
        self._has_shards = self._draws_batches = self._is_testing = False

    def __enter__(self) -> "Run[Config]":
        super().__enter__()
        if self._logs:
            self._cleanup.callback(self._logs.close)
        self._cleanup.callback(self._saver.close)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if not error and self._has_stopped_early and not self._is_testing:
            self._cleanup.callback(self.save)
        try:
            self._cleanup.__exit__(kind, error, traceback)
        except OSError as closing_error:  # The logs are on the same full disk.
            error = error or closing_error
            if not isinstance(error, UserError) and not explain(error, self.folder):
                raise
        if advice := explain(error, self.folder) or pitfalls.explain_ddp(error):
            raise UserError(f"at step {self.clock.step}, {advice}") from None
        # `notebook_launcher` waits for ever for a worker that exits instead of returning.
        is_outermost = not run_folder.is_stage(self.folder)
        return isinstance(error, Stopped) and is_notebook_worker() and is_outermost

    # Getting ready

    def start_at(self, step: int) -> None:
        """Before `resume`: start a fresh run's clock at `step`, for weights trained elsewhere."""
        self._handles_init = True
        samples = step * self.clock.batch_size
        self.clock.load_state_dict({"step": step, "samples": samples, "epoch": 0})

    def resume(self, **objects: Any) -> Clock:
        """Name what a checkpoint holds, restore it if there is one, and return the clock.

        Args:
            **objects: Each network is saved as `NAME.safetensors`; see also `trainable_only`. Any
                other object needs `state_dict` and `load_state_dict`; see also `PerProcess`.
                A `None` is left out.
        """
        self._state = TrainingState({**objects, "scaler": self.accelerator.scaler})
        self._has_shards = any(map(has_shards, self._state.modules.values()))
        if self.config.init and not self._handles_init and self.is_fresh:
            pitfalls.warn_of_unread_init(self.config.init)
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
        for number, scheduler in enumerate(self._schedulers):
            if not (self._state.holds(scheduler) or self._state.holds(scheduler.scheduler)):
                self._state.add(f"prepared_scheduler_{number}", scheduler)
        self._saver.start_from(self.checkpoint, self.clock.step)
        self._stopped_within = self._saver.early_stop_at(self.clock.step)
        self._watch.start()
        if self._logs:
            self._logs.rewind(self.clock.step)
        self._pace.restart(self.clock.samples)
        if not self._is_over:
            self._cleanup.enter_context(self._stop)
        return self.clock

    # The loop

    @property
    def finished(self) -> bool:
        """Whether there is nothing left to train. In test mode, always.

        Outside `batches`, asking also seeds the global generators for the coming step, so that a
        `while not run.finished` loop resumes exactly.
        """
        if not (self._is_over or self._draws_batches):
            self._seed_step()
        return self._is_over

    def finish(self) -> None:
        """End training early, for later launches too, unless they ask for more `steps`.

        Every process must call it, best before the step's `save_if_due`.
        """
        if self._trains:
            self._stopped_within = self.config.steps

    @property
    def _is_over(self) -> bool:
        has_ended = self.clock.step >= self.config.steps or self._has_stopped_early
        return not self._trains or (has_ended and not self._epochs)

    @property
    def _has_stopped_early(self) -> bool:
        return self._stopped_within is not None and self.config.steps <= self._stopped_within

    @cached_property
    def _first_offset(self) -> int:
        return self.offsets[0]

    def _seed_step(self) -> None:
        """By position, so that dropout draws the same masks after a resume."""
        seed_globals_at(self.config.seed, self.clock.samples + self._first_offset, self.device)
        self._watch.is_seeded = True

    def batches(
        self,
        samples: Indexable | Stream | Iterable[Any],
        transform: Transform | None = None,
        collate: Collate = default_collate,
        *,
        per_micro_batch: bool = False,
    ) -> Iterator[Any]:
        """Yield this process's share of each batch, on the run's device, until `finished`.

        Args:
            samples: Anything with `len` and indexing, a `datasets.IterableDataset` or a `Stream`.
            transform: `transform(item, draw)`, which takes its randomness from `draw.rng`.
            collate: Makes a batch of a list of samples. It may draw from the global generators.
            per_micro_batch: Collate each micro-batch separately, as a collator that flattens its
                samples needs. Only `micro_batches` can then open the batch.
        """
        if self._is_over:
            return
        source: Any = DatasetStream(samples) if is_streamed(samples) else samples
        if isinstance(source, Stream):
            require(not self._epochs, "a stream has no length to count --epochs by; use --steps")
            self._state.add("stream", source)
        else:
            require_indexable(source)
            self.clock.epoch_size = len(source)
            if self._epochs:
                self._count_epochs(len(source))
                self._change_config(schedule_steps=max(self.schedule_steps, 1))
        config, clock, workers = self.config, self.clock, self.workers
        collate = for_micro_batches(collate, config.accumulate, per_micro_batch)
        loads = training_loader(source, clock, transform, config, workers, self.device, collate)
        timed, self._draws_batches = self._pace.timed(loads, loader_advice(workers)), True
        try:
            while not self._is_over:
                loaded = next(timed)
                self._seed_step()
                self._sample_names = loaded.names
                yield loaded.batch
        finally:
            self._draws_batches = False
            loads.close()

    def evaluation_batches(
        self,
        samples: Indexable,
        transform: Transform | None = None,
        batch_size: int = 1,
        collate: Collate = default_collate,
    ) -> Iterator[tuple[list[int], Any]]:
        """Yield this process's `(indices, batch)` pairs, for one pass that sees each sample once.

        Merge the results with `Evaluation.gather`. A sharded model needs all processes for each
        forward pass, so then each process gets every batch.

        Args:
            samples: Anything with `len` and indexing, or a `datasets.IterableDataset` that ends.
            transform: As for `batches`. Its draws are the same in every pass.
            batch_size: Samples per batch on one process. Nothing is padded.
            collate: Makes a batch of a list of samples.
        """
        if hasattr(samples, "__len__") and not self._has_shards:
            pitfalls.warn_of_idle_process(math.ceil(len(samples) / batch_size))
        pairs = evaluation_loader(
            samples,
            transform,
            batch_size=batch_size,
            workers=self.workers,
            device=self.device,
            collate=collate,
            dealt=not self._has_shards,
        )
        if self._has_shards:
            return (([*map(RepeatedIndex, indices)], batch) for indices, batch in pairs)
        return pairs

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
        is_due = clock.every(interval) or (self._is_over and interval > 0)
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
        return interval > 0 and (self.clock.every(interval) or self._is_over)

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
        # A score that is not finite is in the records alone.
        self._watch.validated.update(means, *getattr(outcome, "tasks", ())[:1])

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
        self._check_loop()
        reason, is_overdue = None, False
        # The processes must agree to stop, which takes a collective and so a device sync. Do that
        # only on steps that have synced already, to read their losses.
        if not len(self._losses):
            reason = self._stop.reason()
            wants_save = reason or saver.has_failed or saver.is_older_than(config.save_minutes)
            fallbacks = self.performance.fallbacks
            if is_overdue := processes.any_process(wants_save or fallbacks.has_news):
                fallbacks.share()
                reason = next(filter(None, processes.all_gather(reason)), None)
        if reason or self._is_over:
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

    def _check_loop(self) -> None:
        if self._watch.end_step():
            require(not self._epochs, pitfalls.UNKNOWN_EPOCH)
            self._state.check()
        if advice := self._watch.mistyped_best(self._saver.has_best):
            self.save()
            raise UserError(advice)

    def save(self, wait: bool = True) -> None:
        """Save now. Without `wait`, only the snapshot is taken now, and written meanwhile."""
        self._losses.read()
        if self._logs:
            self._logs.flush()
        if self._has_stopped_early:
            self._saver.record_early_stop(self.clock.step, self.config.steps)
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
        what `config.resume` names; else the best; else `config.init`. Afterwards the networks
        hold the last of those checkpoints, tested now or before.

        Args:
            every: Of many checkpoints, test only the one nearest each multiple of so many steps.
        """
        if self._trains:
            self.save()
        self._is_testing = True
        self._stop.__exit__()
        if self._logs:
            self._logs.end_progress()
        if self.is_fresh and self.config.init and not self._trains:
            self.checkpoint = None
            yield Path(self.config.init)
            return
        trained = self.clock.step
        for folder, step, is_tested in chosen_checkpoints(self.config, every):
            self._state.load_weights(folder)
            self.checkpoint, self.clock = folder, Clock(self.config.batch_size, step=step)
            if is_tested:
                logger.info(f"finished at step {trained}; {folder} is already tested")
            else:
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

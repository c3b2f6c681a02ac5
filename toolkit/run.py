"""One launch of a recipe: its folder, devices, clock, logs and checkpoints."""

import dataclasses
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Generic, Literal, Self, SupportsFloat

import numpy as np
import torch
from accelerate.scheduler import AcceleratedScheduler
from torch import Tensor, nn
from torch.utils.data import default_collate

from toolkit import errors, files, loop_checks, observing, start, stopping
from toolkit.checkpoint import final_test, models, privacy, run_folder
from toolkit.checkpoint.hyperparameters import Hyperparameters
from toolkit.checkpoint.mirror import Mirror
from toolkit.checkpoint.saver import Saver
from toolkit.checkpoint.schedulers import hold_at_end
from toolkit.checkpoint.shards import has_shards
from toolkit.checkpoint.state import TrainingState
from toolkit.checkpoint.storage import MANIFEST
from toolkit.clock import Clock
from toolkit.config import unread
from toolkit.config.loading import CONFIG_FILE, to_yaml
from toolkit.config.run_config import Config
from toolkit.config.settings import check_settings
from toolkit.console import logger
from toolkit.data import loader, sampling, streams
from toolkit.data.sampling import Collate, Indexable, Transform
from toolkit.distributed import accelerator, preparing, processes
from toolkit.distributed.batch_norm import synchronise_batch_norms
from toolkit.errors import UserError, require
from toolkit.logs import provenance
from toolkit.logs.loss_window import LossWindow, is_on_device
from toolkit.logs.profiling import Profile
from toolkit.logs.progress import Throughput, loader_advice
from toolkit.logs.writers import Logs, summarise
from toolkit.metrics import Evaluation, RepeatedIndex, format_values
from toolkit.performance.kernels import configure_kernels, fuse_attention
from toolkit.performance.options import Performance
from toolkit.unattended import memory, supervisor
from toolkit.unattended.bad_steps import BadSteps, find_nan_samples
from toolkit.unattended.watchdog import Watchdog
from toolkit.updates import guard_accumulation

# Reading a loss waits for the device, so a GPU is asked only this often, and before each save.
_STEPS_BETWEEN_DEVICE_READS = 10
_UNKNOWN_EPOCH = (
    "--epochs needs the data's length here: pass Run(config, epoch_size=len(data)) and take the "
    "length of the run from run.schedule_steps, or use --steps"
)


class Run(Generic[Config]):
    """The context that a training loop runs in. It never calls back into the loop.

    Entering it locks the run folder, checks and saves the config, and seeds the generators. Every
    process must make the same calls in the same order, except to `log_image`.

    Args:
        config: The settings. `run.config` is a copy with `threads` and `schedule_steps` set.
        data: A `fingerprint` for each data setting, by default of what `data` and `val_data` name.
            A resume is refused if one has changed.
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
        observing.observer.starting(config)
        check_settings(config)
        is_restartable = supervisor.is_supervised() or config.mode == "test"
        require(
            is_restartable or not (config.restarts or config.auto_accumulate),
            supervisor.NEEDS_LAUNCH,
        )
        config = memory.with_chosen_accumulation(config)
        self.config = config if epoch_size is None else config.with_epochs_counted(epoch_size)
        self.folder = config.folder
        self.accelerator = accelerator.make_accelerator(config, accelerator_options, ddp_options)
        self.device: torch.device = self.accelerator.device
        self.clock = Clock(config.batch_size)
        self.performance = self._choose_performance()
        """The optimisations that suit this run's device and settings."""
        self.checkpoint: Path | None = None
        """The checkpoint whose weights were last loaded or saved."""
        self.is_fresh = True
        """Whether no checkpoint supplies the weights, so that `init` and the like apply."""

        self._trains, self._has_own_fingerprints = config.mode == "train", bool(data)
        self._data = dict(data or start.default_fingerprints(config))
        self._cleanup, self._stop = ExitStack(), stopping.StopRequest(config.max_hours)
        self._state = TrainingState({})
        self._saver = Saver(config, best, better)
        self._logs = Logs(self.folder) if self.accelerator.is_main_process else None
        self._losses, self._pace = LossWindow(self._samples_with_nan), Throughput()
        self._watchdog = Watchdog(config.timeout_minutes, lambda: self._stop.is_pending)
        self._hyperparameters = Hyperparameters({})
        self._bad_steps: BadSteps | None = None
        self._profile: Profile | None = None
        self._trained: Config | None = None
        self._reload: Callable[[int], list[str]] | None = None
        self._schedulers: list[AcceleratedScheduler] = []
        self._sample_names: list[str] = []
        self._unchecked_best, self._validated = best, set[str]()
        self._steps_at_early_stop: int | None = None
        self._position_in_batch = 0
        self._has_shards = self._has_stepped = self._is_testing = False
        self._draws_batches = self._is_branch = False
        self._unseeded_generator: Tensor | None = None
        """The state of torch's generator at `resume`, until a step has been seeded."""

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            cleanup.callback(accelerator.forget_accelerate_state)
            cleanup.enter_context(stopping.time_limit())
            begun = start.begin(self.config, self._data, cleanup)
            self.config, self.is_fresh = begun.config, begun.is_fresh
            self.checkpoint = begun.checkpoint if self._trains else None
            self._is_branch = begun.is_branch
            self._trained = begun.saved.config if begun.saved else None
            if self._logs and self.config.mirror:
                self._saver.mirror = Mirror(self.config)
                cleanup.callback(self._saver.mirror.close)
            self._watchdog.start(self.folder, processes.rank(), cleanup)
            if processes.world_size() > 1:  # Its own timer would go on while the job is suspended.
                torch.distributed.group.WORLD.set_timeout(timedelta(days=20))  # type: ignore[union-attr]
            self.performance = self._choose_performance()
            how = f"threads: {self.config.threads} each; {self.performance.precision}"
            logger.info(f"{processes.describe_devices(self.device)} ({how})")
            configure_kernels(self.config, self.device)
            cleanup.callback(fuse_attention, True)
            sampling.seed_globals(self.config.seed, "initial weights", device=self.device)
            if self._logs:
                cleanup.callback(self._logs.close)
            cleanup.callback(self._saver.close)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        observing.observer.closed(self)
        self._watchdog.is_in_step = False
        try:
            self._require_folder()
        except errors.Crash:
            with suppress(OSError, UserError):  # Any other error only follows from this one.
                self._cleanup.close()
            raise
        if not error:
            self._cleanup.callback(self._end)
        try:
            self._cleanup.__exit__(kind, error, traceback)
        except OSError as closing_error:  # The logs are on the same full disk.
            error = error or closing_error
            if not (isinstance(error, UserError) or errors.explained(error, self.folder, 0)):
                raise
        if advice := errors.explained(error, self.folder, self.clock.step):
            if isinstance(advice, errors.OutOfMemory):
                memory.retry_with_more(self.config)
            raise advice from None
        if isinstance(error, errors.Stopped):
            processes.any_process(True)  # A launcher ends the others as soon as one has left.
        # `notebook_launcher` waits for ever for a worker that exits instead of returning.
        must_return = isinstance(error, errors.Stopped) and accelerator.is_notebook_worker()
        stopping.StopRequest.has_stopped_worker |= must_return
        return must_return

    def _require_folder(self) -> None:
        if self._logs:  # The other processes may outlast the main one's lock.
            run_folder.require_still_there(self.folder)

    def _end(self) -> None:
        """Complete a run whose loop has ended without an error."""
        if not self._trains:
            return
        unread.require_read(self.config, *unread.DATA_KEYS * self._has_stepped)
        if self._profile:
            self._profile.finish()
        if self._has_stopped_early and not self._is_testing:
            self.save()
        if self._logs and (self._is_over or self._is_testing or self._has_stepped):
            self._saver.close()
            run_folder.mark_finished(self.folder)

    def _choose_performance(self) -> Performance:
        precision = self.accelerator.mixed_precision.replace("no", "fp32")
        return Performance.for_run(self.config, self.device, precision)

    # Getting ready

    @property
    def schedule_steps(self) -> int:
        """The length of the learning-rate schedule, which the run's first launch fixed."""
        require(self.config.schedule_steps or not self.config.pending_epochs, _UNKNOWN_EPOCH)
        return self.config.schedule_steps or self.config.steps

    @property
    def workers(self) -> int:
        """The number of loader workers: `config.workers`, or the default for the device."""
        workers = self.config.workers
        return processes.default_workers(self.device) if workers is None else workers

    @property
    def offsets(self) -> list[int]:
        """Where this process's samples lie in each global batch, in rising order."""
        return loader.own_offsets(self.config.batch_size, self.config.accumulate)

    def load_init(self, **networks: nn.Module) -> None:
        """Give a fresh run's networks the weights that `config.init` names, before `prepare`.

        Args:
            **networks: The networks, under the names that a checkpoint has for them. A lone
                weights file is loaded whatever the name.
        """
        if self.is_fresh and self.config.init:
            unread.note_read(self.config, "init")
            models.load_initial_weights(self.config.init, networks)

    def start_at(self, step: int) -> None:
        """Start a fresh run's clock at `step`, for weights trained elsewhere, before `resume`."""
        samples = step * self.clock.batch_size
        self.clock.load_state_dict({"step": step, "samples": samples, "epoch": 0})

    def prepare(self, *objects: Any) -> Any:
        """Call `accelerator.prepare`, with Adam fused and batch norm synchronised.

        Args:
            *objects: Networks, optimisers and LR schedulers. They come back prepared, in the same
                order. A scheduler advances once for each call of its `step`.
        """
        syncs = self.accelerator.num_processes > 1 and self.config.sync_batch_norm
        for item in objects:
            if isinstance(item, torch.optim.Optimizer):
                self.performance.fuse(item)
            elif isinstance(item, nn.Module) and syncs:
                synchronise_batch_norms(item)
        # A network that `fully_shard` has been applied to shares its own gradients.
        wanted = [None if has_shards(item) else item for item in objects]
        wrapped = zip(objects, self.accelerator.prepare(*wanted, None), strict=False)
        prepared = [item if new is None else new for item, new in wrapped]
        for item in prepared:
            if has_shards(item):
                preparing.add_autocast(item, self.accelerator)
            elif isinstance(item, nn.Module):
                preparing.follow_freezing(item, self.accelerator)
            elif isinstance(item, AcceleratedScheduler):
                require(self.config.schedule_steps, _UNKNOWN_EPOCH)
                item.split_batches = True  # Otherwise Accelerate steps it once for each process.
                self._schedulers.append(item)
        return tuple(prepared) if len(prepared) > 1 else prepared[0]

    def resume(self, **objects: Any) -> Clock:
        """Name what a checkpoint holds, restore it if there is one, and return the clock.

        Args:
            **objects: Each network is saved as `NAME.safetensors`; see also `trainable_only`. Any
                other object needs `state_dict` and `load_state_dict`; see also `PerProcess`.
                A `None` is left out.
        """
        if stopping.StopRequest.has_stopped_worker:
            errors.stop_program()
        self._state = TrainingState({**objects, "scaler": self.accelerator.scaler})
        self._has_shards = any(map(has_shards, self._state.modules.values()))
        logger.info(summarise(self._state.modules))
        processes.on_main_process(
            lambda: self._logs.trackers.start(self.config) if self._logs else None
        )
        if not self._trains:
            return self.clock
        self._load()
        self._saver.start_from(self.checkpoint, self.clock.step)
        self._steps_at_early_stop = self._saver.early_stop_at(self.clock.step)
        if self._logs:
            self._logs.rewind(self.clock.step)
        self._pace.restart(self.clock.samples)
        if not self._is_over:
            self._cleanup.enter_context(self._stop)
            self._position_in_batch = self.offsets[0]
            self._unseeded_generator = torch.get_rng_state()
            self._get_ready_to_step()
        observing.observer.resumed(self, self._state)
        return self.clock

    def _load(self) -> None:
        """Restore the checkpoint, if there is one, under this launch's hyperparameters."""
        others = self._state.others
        self._hyperparameters = Hyperparameters(others)
        if self.checkpoint:
            self._state.load(self.checkpoint)
        for number, scheduler in enumerate(self._schedulers):
            if not (self._state.holds(scheduler) or self._state.holds(scheduler.scheduler)):
                self._state.add(f"prepared_scheduler_{number}", scheduler)
        for stateful in others.values():
            hold_at_end(stateful, lambda: self.clock.step + 1 >= self.schedule_steps)
        if self.checkpoint:
            manifest = files.read_json(self.checkpoint / MANIFEST)
            self.clock.load_state_dict(manifest["clock"])
            logger.info(f"resuming at step {self.clock.step} from {self.checkpoint}")
            loaded = self._hyperparameters.read() if self._is_branch else {}
            old = manifest.get("hyperparameters", loaded)
            self._hyperparameters.apply_changes(old, others.values())

    def _get_ready_to_step(self) -> None:
        config, optimizers = self.config, list(self._hyperparameters.optimizers.values())
        modules = list(self._state.modules.values())
        if self._logs:
            provenance.record_launch(config, processes.world_size())
        if config.accumulate > 1:
            guard_accumulation(self.accelerator, optimizers)
            memory.warn_of_batch_norm(config, modules)
        if config.skip_bad_steps:
            self._bad_steps = BadSteps(modules, optimizers, self.folder, config.skip_bad_steps)
        if config.profile:
            self._profile = Profile(config, self.clock, self.accelerator, self._pace)
        self._begin_step()

    def _begin_step(self) -> None:
        supervisor.note_place(self.folder, self.clock.step)
        self._hyperparameters.begin_step()
        if self._profile:
            self._profile.begin_step()

    # The loop

    @property
    def finished(self) -> bool:
        """Whether there is nothing left to train. In test mode there never is anything."""
        # `batches` and `save_if_due` seed each step. Only the step at which a `while` loop resumes
        # follows neither. `resume` cannot seed it, because set-up after `resume` may draw too.
        if self._unseeded_generator is not None:
            self._seed_step()
        return self._is_over

    def finish(self) -> None:
        """End training early, for later launches too, unless they ask for more `steps`.

        Every process must call it, best before the step's `save_if_due`.
        """
        if self._trains:
            self._steps_at_early_stop = self.config.steps

    @property
    def _is_over(self) -> bool:
        has_ended = self.clock.step >= self.config.steps or self._has_stopped_early
        return not self._trains or (has_ended and not self.config.pending_epochs)

    @property
    def _has_stopped_early(self) -> bool:
        """Whether `finish` was called. Raising `--steps` resumes training."""
        planned = self._steps_at_early_stop
        return planned is not None and self.config.steps <= planned

    def _seed_step(self) -> None:
        """Seed the global generators by position, so that dropout repeats after a resume."""
        self._unseeded_generator, position = None, self.clock.samples + self._position_in_batch
        if position or self._draws_batches:  # At the very start, entering the run has seeded them.
            sampling.seed_globals_at(self.config.seed, position, device=self.device)

    def batches(
        self,
        samples: Indexable | streams.Stream | Iterable[Any],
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

        def load(transform: Transform | None, collate: Collate) -> Iterator[Any]:
            if self._is_over:
                return
            source, config, workers = self._attach(samples), self.config, self.workers
            collate = loader.for_micro_batches(collate, config.accumulate, per_micro_batch)
            loads = loader.training_loader(
                source, self.clock, transform, config, workers, self.device, collate
            )
            if not isinstance(source, streams.Stream):
                self._reload = partial(find_nan_samples, source, transform, config, self.clock)
            timed, self._draws_batches = self._pace.timed(loads, loader_advice(workers)), True
            try:
                while not self._is_over:
                    self._watchdog.is_in_step = True
                    loaded = next(timed)
                    self._seed_step()
                    self._sample_names = loaded.names
                    yield loaded.batch
            finally:
                self._draws_batches = self._watchdog.is_in_step = False
                loads.close()

        return observing.observer.batches(load, transform, collate)

    def _samples_with_nan(self, step: int) -> list[str]:
        return self._reload(step) if self._reload else []

    def _attach(self, samples: Any) -> Indexable | streams.Stream:
        """Save a stream's place with each checkpoint, or count epochs by a dataset's length."""
        source = streams.DatasetStream(samples) if streams.is_streamed(samples) else samples
        if isinstance(source, streams.Stream):
            advice = "a stream has no length to count --epochs by; use --steps"
            require(not self.config.pending_epochs, advice)
            self._state.add("stream", source)
            return source
        streams.require_indexable(source)
        self.clock.epoch_size = len(source)
        if self.config.pending_epochs:
            config = self.config.with_epochs_counted(len(source))
            length = config.schedule_steps or max(config.steps, 1)
            self.config = dataclasses.replace(config, schedule_steps=length)
            text = to_yaml(self.config)
            processes.on_main_process(lambda: files.write_text(self.folder / CONFIG_FILE, text))
        return source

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
        samples = observing.observer.evaluation_samples(samples)
        is_counted = hasattr(samples, "__len__") and not self._has_shards
        leaves_one_idle = (
            is_counted and math.ceil(len(samples) / batch_size) < processes.world_size()
        )
        if leaves_one_idle and "torchmetrics" in sys.modules:
            logger.warning(
                "a process has no samples to evaluate, on which a torchmetrics metric.compute() "
                "may crash or hang; call toolkit.compute_metric(metric) instead"
            )
        pairs = loader.evaluation_loader(
            samples,
            transform,
            batch_size=batch_size,
            workers=self.workers,
            device=self.device,
            collate=collate,
            dealt=not self._has_shards,
        )
        for indices, batch in pairs:
            self._watchdog.has_advanced = True
            yield [*map(RepeatedIndex, indices)] if self._has_shards else indices, batch

    def log(self, losses: Mapping[str, Tensor | float], **gauges: SupportsFloat | None) -> None:
        """Record a step's losses. Call it after each tick.

        Args:
            losses: They are averaged over `log_every` steps and over the processes. One that is
                not finite stops the run before it can be saved.
            **gauges: Values to log as they are. `lr` is by default the first optimiser's.
        """
        observing.observer.logged({**losses, **gauges})
        clock, interval = self.clock, self.config.log_every
        names = self._sample_names or [f"the samples drawn since step {clock.previous_step}"]
        self._watchdog.has_advanced, self._watchdog.is_in_step = True, False
        is_skipped = self._bad_steps and self._bad_steps.undo_if_bad(clock.step, losses)
        self._losses.add(clock.step, {} if is_skipped else losses, names)
        is_due = clock.every(interval) or (self._is_over and interval > 0)
        patience = _STEPS_BETWEEN_DEVICE_READS if any(map(is_on_device, losses.values())) else 1
        latest = self._losses.read() if is_due or len(self._losses) >= patience else {}
        if is_due:
            means, speed = self._losses.take_means(), self._pace.read(clock.samples)
            gauges = {"lr": self._hyperparameters.lr} | gauges
            if self._logs:
                self._logs.add_to_row("train", _floats(means | gauges), clock.state_dict())
                self._logs.add_speed(speed, clock.step)
        if self._logs:
            self._logs.show_progress(clock.step, self.config.steps, latest)

    @property
    def validation_due(self) -> bool:
        """Whether to validate now: every `validate_every` steps, and at the last step."""
        interval = self.config.validate_every
        return interval > 0 and (self.clock.every(interval) or self._is_over)

    def report(self, split: str, outcome: Evaluation | Mapping[str, SupportsFloat]) -> None:
        """Log an evaluation's means.

        Args:
            split: Their prefix in the logs. Those of "val" are also printed, and pick the best
                checkpoint.
            outcome: An `Evaluation`, or the means by name.
        """
        means = _floats(outcome.means if isinstance(outcome, Evaluation) else outcome)
        observing.observer.logged({split: means}, is_score=split == "val")
        if self._logs:
            self._logs.add_to_row(split, means, self.clock.state_dict())
        if split == "val":
            unread.require_read(self.config, "val_data")
            logger.info(f"step {self.clock.step}: val {format_values(means)}")
            self._saver.consider(means, self.clock.step)
            # A score that is not finite is only in the records, and not among the means.
            self._validated.update(means, *getattr(outcome, "tasks", ())[:1])

    def log_image(self, name: str, image: np.ndarray | Tensor) -> Path | None:
        """Send an image to TensorBoard and `samples/`. Only the main process does.

        Args:
            name: Its tag, such as "val/prediction".
            image: An array or tensor with 1, 3 or 4 channels first or last, or with none. Floats
                run from 0 to 1, and integers to 255.
        """
        return self._logs.image(name, image, self.clock.step) if self._logs else None

    # Saving

    def save_if_due(self) -> None:
        """End a step: save at an interval, a new best or the end. If asked to, save and stop."""
        observing.observer.step_ended()
        clock, config, saver = self.clock, self.config, self._saver
        self._watchdog.has_advanced, self._watchdog.is_in_step = True, False
        self._check_loop()
        if self._bad_steps:
            self._bad_steps.end_step()
        reason, is_overdue = None, False
        # The processes must agree to stop, which takes a collective and so a device sync. That is
        # done only on steps that have synced already, to read their losses.
        if not len(self._losses):
            reason = self._stop.reason()
            wants_save = reason or saver.has_failed or saver.is_older_than(config.save_minutes)
            if is_overdue := processes.any_process(wants_save):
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
            errors.stop_program()
        self._begin_step()
        if not self._draws_batches:
            self._watchdog.is_in_step = not self._is_over
            self._seed_step()

    def _require_init_used(self) -> None:
        if self.is_fresh:
            unread.require_read(self.config, "init", advice="; call run.load_init(model=model)")

    def _check_loop(self) -> None:
        """Refuse at the first step, or the first validation, what would spoil the run later."""
        if not self._has_stepped:
            self._has_stepped = True
            require(not self.config.pending_epochs, _UNKNOWN_EPOCH)
            self._state.check()
            if not self._has_own_fingerprints:  # The loop may have downloaded its data by now.
                self._data = start.default_fingerprints(self.config)
            self._require_init_used()
            loop_checks.check_first_step(self.config, self.performance, self._unseeded_generator)
        if not (self._unchecked_best and self._validated):
            return
        best, self._unchecked_best = self._unchecked_best, None
        if self._saver.has_best or best in self._validated:
            return
        if problem := loop_checks.misspelling_of(best, self._validated):
            self.save()
            raise UserError(problem)

    def save(self, wait: bool = True) -> None:
        """Save now. Without `wait`, a snapshot is taken now and written in the background."""
        self._losses.read()
        self._require_folder()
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
            "text_settings": privacy.text_settings(self.config),
            "hyperparameters": self._hyperparameters.as_built,
        }
        self._saver.begin(self._state, self.config, manifest)
        self.checkpoint = self._saver.folder_for(self.clock.step)
        if wait:
            self.wait_for_save()

    def wait_for_save(self) -> None:
        """Wait until the last checkpoint is on the disk. Every process must call it."""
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
        self._watchdog.is_in_step = False
        if self._profile:
            self._profile.finish()
        if self._trains:
            self.save()
        self._is_testing = True
        self._stop.__exit__()
        if self._logs:
            self._logs.end_progress()
        if self.is_fresh and self.config.init and not self._trains:
            yield Path(self.config.init)
            return
        trained = self.clock.step
        conditions = final_test.conditions_of(self.config, self._data)
        for folder, step, is_tested in final_test.chosen_checkpoints(
            self.config, every, conditions
        ):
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
            data: The name of the test data, if that is neither the validation data nor
                `config.test_data`.
            subject: What was tested, if not the checkpoint last loaded.
        """
        config = self.config
        self._require_init_used()
        unread.require_read(config, "test_data" if config.test_data else "val_data")
        split, name = final_test.name_of_data(config, data, self._trained)
        evaluation = Evaluation(evaluation.tasks, _floats(evaluation.means))
        observing.observer.logged({"test": evaluation.means}, is_score=True)
        if self._logs:
            self._logs.scalars(split, evaluation.means, self.clock.step)
            self._logs.flush()
        tested = subject or self.checkpoint or str(self.config.init)
        final_test.record_result(
            config,
            evaluation,
            tested,
            self.clock.step,
            data=name,
            split=split,
            conditions=final_test.conditions_of(config, self._data),
        )


def _floats(values: Mapping[str, Any]) -> dict[str, float]:
    """Convert tensors and NumPy scalars to Python's numbers, and leave out any None."""
    return {
        key: value.item() if hasattr(value, "item") else value
        for key, value in values.items()
        if value is not None
    }

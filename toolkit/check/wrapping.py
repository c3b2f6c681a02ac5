"""Wrapping the toolkit from outside, in a process that then runs the checked script and ends."""

import inspect
import os
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
from accelerate import Accelerator
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import Subset

from toolkit.check.observer import Observer
from toolkit.check.plan import Plan
from toolkit.checkpoint import run_folder
from toolkit.clock import Clock
from toolkit.config.run_config import RunConfig
from toolkit.data.iterables import is_streamed
from toolkit.data.sampling import check_batch_size
from toolkit.distributed.devices import cores_per_process
from toolkit.errors import UserError, require
from toolkit.run import Run

# A prime, so that neither batches nor processes share it evenly.
_MOST_EVALUATED = 67
NEEDS_RUN = "check follows a loop through `Run`, `run.resume` and `clock.tick()`"


class Wrappers:
    """Each `_wrap_NAME` stands in for a method of `Run`, and gets the original first."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._threads = max(cores_per_process() * plan.processes // 2, 1)
        self._configs: dict[Run, RunConfig] = {}
        self._observers: dict[Run, Observer] = {}
        self._names: Counter[str] = Counter()

    def install(self) -> None:
        for name in vars(Wrappers):
            if name.startswith("_wrap_"):
                _wrap(Run, name.removeprefix("_wrap_"), getattr(self, name))
        _wrap(Clock, "tick", self._tick)
        _wrap(Accelerator, "__init__", self._make_accelerator)
        self._redirect_folders()
        register_optimizer_step_pre_hook(self._before_update)
        register_module_forward_pre_hook(self._before_forward)
        register_module_forward_hook(self._after_forward, with_kwargs=True)
        torch.manual_seed = self._noting_seeds(torch.manual_seed)
        # The program that `-g` and `-d` start would be out of sight, and in the user's folders.
        os.execv = _refuse_relaunch  # type: ignore[assignment]

    @property
    def _training(self) -> list[Observer]:
        """The observer of the innermost run that has resumed, if there is one."""
        return list(self._observers.values())[-1:]

    def _redirect_folders(self) -> None:
        """Every run folder moves into the launch's, keeping its path, so stages stay nested."""
        root, original = self._plan.folder / "runs", vars(RunConfig)["folder"].fget

        def folder(config: RunConfig) -> Path:
            path = original(config).resolve()
            return path if path.is_relative_to(root) else root.joinpath(*path.parts[1:])

        RunConfig.folder = property(folder)  # type: ignore[assignment,method-assign]

    def _wrap___init__(self, init: Any, run: Run, config: RunConfig, **options: Any) -> None:
        require(
            config.mode == "train" and not config.resume,
            "check trains a new run; leave out --mode and --resume",
        )
        check_batch_size(config.batch_size, config.accumulate, 2)
        config.path = config.path and str(config.folder)
        config.threads = config.threads or self._threads
        config.plain, config.precision, config.workers = self._plan.plain, "fp32", 0
        config.log_with, config.log_every, config.max_hours, config.save_minutes = [], 1, 0, 0
        self._configs[run] = config
        init(run, config, **options)

    def _wrap___exit__(self, leave: Any, run: Run, *error: Any) -> bool:
        if run in self._observers:
            self._observers.pop(run).close()
        return leave(run, *error)

    def _wrap_resume(self, resume: Any, run: Run, **objects: Any) -> Clock:
        clock = resume(run, **objects)
        name = run.folder.name if run_folder.is_stage(run.folder) else run.config.recipe
        self._names[name] += 1
        name += f" {self._names[name]}" * (self._names[name] > 1)
        self._observers[run] = Observer(name, run, self._configs[run], self._plan)
        return clock

    def _wrap_batches(self, batches: Any, run: Run, *args: Any, **options: Any) -> Iterator[Any]:
        require(run in self._observers, "call run.resume before run.batches")
        call = inspect.signature(batches).bind(run, *args, **options)
        call.apply_defaults()

        def load(transform: Any, collate: Any) -> Iterator[Any]:
            call.arguments.update(transform=transform, collate=collate)
            return batches(*call.args, **call.kwargs)

        transform, collate = call.arguments["transform"], call.arguments["collate"]
        return self._observers[run].watch_batches(load, transform, collate)

    def _wrap_evaluation_batches(
        self, batches: Any, run: Run, samples: Any, *args: Any, **options: Any
    ) -> Iterator[Any]:
        if is_streamed(samples):
            samples = samples.take(_MOST_EVALUATED)
        elif hasattr(samples, "__len__") and len(samples) > _MOST_EVALUATED:
            samples = Subset(samples, range(_MOST_EVALUATED))
        return batches(run, samples, *args, **options)

    def _wrap_log(self, log: Any, run: Run, losses: Any, **gauges: Any) -> None:
        self._record(run, "logged value", {**losses, **gauges})
        log(run, losses, **gauges)

    def _wrap_report(self, report: Any, run: Run, split: str, outcome: Any) -> None:
        kind = "score" if split == "val" else "logged value"
        self._record(run, kind, {split: getattr(outcome, "means", outcome)})
        report(run, split, outcome)

    def _wrap_record_test(
        self, record: Any, run: Run, evaluation: Any, *args: Any, **options: Any
    ) -> None:
        self._record(run, "score", {"test": evaluation.means})
        record(run, evaluation, *args, **options)

    def _wrap_save_if_due(self, save_if_due: Any, run: Run) -> None:
        if run in self._observers:
            self._observers[run].end_step()
        save_if_due(run)

    def _record(self, run: Run, kind: str, values: Any) -> None:
        if run in self._observers:
            self._observers[run].record(kind, values)

    def _tick(self, tick: Any, clock: Clock, n: int = 1) -> None:
        require(self._observers, f"{NEEDS_RUN}, and this loop ticks before any `run.resume`")
        tick(clock, n)
        for observer in self._training:
            if clock is observer.run.clock:
                observer.watch_tick()

    def _make_accelerator(self, init: Any, *args: Any, **options: Any) -> None:
        """Stops a script without a `Run` early, as nothing would keep it out of its own folders."""
        require(self._configs, f"{NEEDS_RUN}, and this script makes its own Accelerator")
        init(*args, **options)

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for observer in self._training:
            observer.watch_update(optimizer)

    def _before_forward(self, *_: Any) -> None:
        for observer in () if torch.compiler.is_compiling() else self._training:
            observer.begin_step()

    def _after_forward(self, module: Any, args: Any, options: Any, outputs: Any) -> None:
        for observer in () if torch.compiler.is_compiling() else self._training:
            observer.watch_forward(module, {**dict(enumerate(args)), **options}, outputs)

    def _noting_seeds(self, manual_seed: Any) -> Any:
        def noting(seed: int) -> torch.Generator:
            for observer in self._training:
                observer.draws.is_reseeded |= not observer.draws.is_paused
            return manual_seed(seed)

        return noting


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **options: wrapper(original, *args, **options))


def _refuse_relaunch(*_: Any) -> NoReturn:
    raise UserError("check chooses the processes itself; leave out the flags that do, such as -d")

"""Recording a script's runs, and steering each through a few steps to a save, a kill or the end."""

import os
import signal
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.optim import optimizer as optimizers
from torch.utils.data import Subset

from toolkit import observing
from toolkit.check.neutral import NeutralDraws, collate_globally
from toolkit.check.trace import Plan, Summary, Trace, TraceWriter, leaves, summarise
from toolkit.check.update_recorder import UpdateRecorder
from toolkit.checkpoint.run_folder import is_stage
from toolkit.checkpoint.state import TrainingState
from toolkit.clock import Clock
from toolkit.config.run_config import RunConfig
from toolkit.data.sampling import Draw, check_batch_size
from toolkit.data.streams import is_streamed
from toolkit.distributed import processes
from toolkit.errors import UserError, require
from toolkit.run import Run
from toolkit.updates import unwrapped

# This is about the rounding error of a long sum in float32, such as a batch norm's variance.
_JITTER = 1e-5
# It is a prime, so that neither batches nor processes share it evenly.
_MOST_EVALUATED = 67
# If the first launch imports one of these, the others are forked with it already imported.
_SLOW_LIBRARIES = {"datasets", "gymnasium", "monai", "peft", "timm", "torchvision", "transformers"}
_SLOW_LIBRARIES |= {"lightning", "pytorch_lightning", "transformers.trainer"}


class Recorder(observing.Observer):
    """The observer of one process of a launch.

    It watches one run at a time, from its `resume` on. Until a `RunConfig` shows that the script
    will have one, an `UpdateRecorder` does the watching.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan, self._path = plan, plan.trace_file(int(os.environ.get("RANK", "0")))
        self._threads = max(processes.cores_per_process() * plan.processes // 2, 1)
        self._writer, self._draws = TraceWriter(self._path), NeutralDraws()
        self._names: Counter[str] = Counter()
        self._config: Any = None
        """The config that the script gave its run. The loop may read it instead of the run's."""
        self._run: Any = None
        self._cleanup = ExitStack()
        self._bare = UpdateRecorder(plan, self._writer, Trace.read(self._path))

    def install(self) -> None:
        """Watch this process for the rest of its life, through the toolkit's and torch's hooks."""
        observing.observer = self
        optimizers.register_optimizer_step_pre_hook(self._before_update)
        optimizers.register_optimizer_step_post_hook(self._bare.after_update)
        register_module_forward_hook(self._after_forward, with_kwargs=True)
        manual_seed = torch.manual_seed

        def note_seed(seed: int) -> torch.Generator:
            self._draws.is_reseeded |= bool(self._run) and not self._draws.is_paused
            return manual_seed(seed)

        # Nothing would watch such processes, or keep them out of the user's own folders.
        def refuse(*_: Any, **__: Any) -> NoReturn:
            raise UserError("check chooses the processes itself; leave out flags such as -d")

        torch.manual_seed, os.execv, torch.multiprocessing.spawn = note_seed, refuse, refuse  # type: ignore[assignment]

    def parsed(self, config: RunConfig) -> None:
        self._bare.stop()
        # A check must reach no store of the user's, and relaunches by itself.
        config.mirror, config.restarts, config.auto_accumulate = None, 0, False

    def folder(self, path: Path) -> Path:
        self._bare.stop()
        # The whole path is kept, so that stages stay inside their run.
        root, path = self._plan.folder / "runs", path.resolve()
        return path if path.is_relative_to(root) else root.joinpath(*path.parts[1:])

    def starting(self, config: RunConfig) -> None:
        self.parsed(config)
        is_new = config.mode == "train" and not config.resume
        require(is_new, "check trains a new run; leave out --mode and --resume")
        check_batch_size(config.batch_size, config.accumulate, 2)
        config.path = config.path and str(config.folder)
        config.threads = config.threads or self._threads
        config.plain, config.precision, config.workers = self._plan.plain, "fp32", 0
        config.log_with, config.log_every, config.max_hours, config.save_minutes = [], 1, 0, 0
        self._config = config

    def resumed(self, run: Run, state: TrainingState) -> None:
        name = run.folder.name if is_stage(run.folder) else run.config.recipe
        self._names[name] += 1
        self._name = name = name + f" {self._names[name]}" * (self._names[name] > 1)
        self._run, self._state, self._draws, self._updates = run, state, NeutralDraws(), 0
        self._networks = {key: unwrapped(module) for key, module in state.modules.items()}
        self._validates = run.config.validate_every > 0
        # The run validates, saves a step later, and is killed a step after that.
        left = self._plan.steps if run.config.pending_epochs else run.config.steps - run.clock.step
        self._save_tick = max(min(self._plan.steps, left) // 2, 1)

        earlier = Trace.read(self._path)
        ticks = {step: tick for (run_name, tick), step in earlier.steps.items() if run_name == name}
        self._tick = ticks.get(run.clock.step, 0)
        self._awaits_kill = self._plan.is_killed and name not in earlier.killed
        if name in earlier.killed:
            self._save_tick = earlier.killed[name] - 1
            self._writer.add("resumed", {name: earlier.resumed.get(name, self._tick)})
        if self._plan.is_jittered:
            self._jitter_weights()
        if not self._tick:
            self._writer.add("steps", {(name, 0): run.clock.step})
            self._record_weights()
        # The script may make a later run's config from this one's.
        self._cleanup.callback(vars(self._config).update, dict(vars(self._config)))
        if self._plan.is_neutral:
            self._cleanup.enter_context(self._draws)
        self._steer()

    def closed(self, run: Run) -> None:
        if run is self._run:
            self._run = None
            self._cleanup.close()

    def batches(self, load: Callable[..., Iterator], transform: Any, collate: Any) -> Iterator:
        require(self._run, "call run.resume before run.batches")
        checksums: Counter[str] = Counter()

        def watched(item: Any, draw: Draw) -> Any:
            sample = transform(item, draw) if transform else item
            # They are summed, so that the processes' shares add up to one process's batch.
            checksums.update({name: summarise(leaf).checksum for name, leaf in leaves(sample)})
            return sample

        def neutral(samples: list[Any]) -> Any:
            return collate_globally(collate, samples, self._run.offsets, self._tick)

        self._draws.is_paused = True
        with closing(load(watched, neutral if self._plan.is_neutral else collate)) as batches:  # type: ignore[type-var]
            for batch in batches:
                totals = {key: Summary(total, np.empty(0), 0) for key, total in checksums.items()}
                self._record("sample", totals, ahead=1)
                self._record("batch", batch, ahead=1)
                self._record_sums("batch sum", batch, "")
                checksums.clear()
                if self._plan.is_neutral:
                    self._draws.begin_step(self._tick)
                self._draws.is_paused = False
                yield batch
                self._draws.is_paused = True

    def evaluation_samples(self, samples: Any) -> Any:
        if is_streamed(samples):
            return samples.take(_MOST_EVALUATED)
        is_long = hasattr(samples, "__len__") and len(samples) > _MOST_EVALUATED
        return Subset(samples, range(_MOST_EVALUATED)) if is_long else samples

    def ticked(self, clock: Clock) -> None:
        require(self._run, "call run.resume before clock.tick")
        if clock is not self._run.clock:
            return
        self._tick, self._updates = self._tick + 1, 0
        self._draws.end_step()
        self._draws.is_paused = True  # No exception covers a draw in evaluation.
        self._writer.add("draws", self._draws.used)
        self._writer.add("steps", {(self._name, self._tick): clock.step})
        self._record("clock", clock.step, "step")
        if self._awaits_kill and self._tick > self._save_tick:
            self._writer.add("killed", {self._name: self._tick})
            self._run.wait_for_save()  # This also waits for the other process's trace.
            os.kill(os.getpid(), signal.SIGKILL)
        if self._tick > self._plan.steps:  # The loop does not ask the run when to stop.
            raise SystemExit
        self._steer()

    def logged(self, values: Any, is_score: bool = False) -> None:
        if self._run:
            self._record("score" if is_score else "logged value", values)

    def step_ended(self) -> None:
        if self._run:
            self._record_weights()
            states = {key: other.state_dict() for key, other in self._state.others.items()}
            self._record("state", states)
            self._draws.is_paused = self._tick >= self._plan.steps

    def _after_forward(self, module: nn.Module, args: Any, options: Any, outputs: Any) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        if self._bare.is_on:
            self._bare.after_forward(module, args)
        for name, network in self._networks.items() if self._run else ():
            if module is network and not self._updates:
                self._record_sums("input", {**dict(enumerate(args)), **options}, name)
                self._record_sums("output", outputs, name)

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Record the learning rates and the gradients. Then save those, or follow the saved."""
        self._writer.add("libraries", dict.fromkeys(_SLOW_LIBRARIES & sys.modules.keys(), True))
        if self._bare.is_on:
            self._bare.before_update(optimizer)
        if not self._run:
            return
        names = {
            parameter: f"{prefix}.{key}"
            for prefix, network in self._networks.items()
            for key, parameter in network.named_parameters()
        }
        parameters = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        gradients = {
            names.get(parameter, f"{type(optimizer).__name__}.params.{index}"): parameter.grad
            for index, parameter in enumerate(parameters)
            if parameter.grad is not None
        }
        lrs = [float(group.get("lr", 0)) for group in optimizer.param_groups]
        self._record("learning rate", lrs, ahead=1)
        self._record("gradient", gradients, ahead=1)

        plan, file = self._plan, f"gradients-{self._name}-{self._tick}-{self._updates}.pt"
        self._updates += 1
        if plan.follows and (plan.follows / file).exists():
            for name, saved in torch.load(plan.follows / file, weights_only=True).items():
                if name in gradients and gradients[name].shape == saved.shape:
                    gradients[name].detach().copy_(saved)
        elif not (plan.follows or plan.is_killed):
            torch.save(gradients, plan.folder / file)

    def _record(self, kind: str, value: Any, name: str = "", ahead: int = 0) -> None:
        """Record `value` under the step just ticked or, with `ahead=1`, the one under way."""
        self._writer.record(self._name, self._tick + ahead, kind, value, name)

    def _record_sums(self, kind: str, value: Any, name: str) -> None:
        """Record sums over the batch axis, so that the processes' shares add up."""
        sums = {
            key: leaf.detach().float().square().sum(0)
            for key, leaf in leaves(value)
            if torch.is_tensor(leaf) and leaf.ndim and not leaf.is_complex()
        }
        self._record(kind, sums, name, ahead=1)

    def _record_weights(self) -> None:
        self._record("weight", {key: value.state_dict() for key, value in self._networks.items()})

    def _jitter_weights(self) -> None:
        generator = torch.Generator().manual_seed(0)
        for parameter in nn.ModuleList(self._networks.values()).parameters():
            if not nn.parameter.is_lazy(parameter) and parameter.is_floating_point():
                noise = torch.randn(parameter.shape, generator=generator)
                parameter.detach().mul_(1 + _JITTER * noise)

    def _steer(self) -> None:
        """Set the intervals. `steps` stays, so that the schedules are those of the whole run."""
        for config in (self._config, self._run.config):
            config.save_every = int(self._tick == self._save_tick)
            if self._validates:
                config.validate_every = 1 if self._tick == self._save_tick - 1 else sys.maxsize
        if self._tick >= self._plan.steps:
            self._run.finish()

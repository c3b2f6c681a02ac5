"""Recording one run's steps, and steering it through a few of them to a save, a kill or the end."""

import os
import signal
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
import torch
from torch import nn

from toolkit.check.neutral import NeutralDraws, collate_globally
from toolkit.check.plan import Plan
from toolkit.check.trace import Trace, TraceWriter
from toolkit.check.values import Summary, leaves, summarise
from toolkit.check.variables import loop_variables
from toolkit.config.run_config import RunConfig
from toolkit.data.sampling import Collate, Draw, Transform
from toolkit.distributed import processes
from toolkit.ema import unwrapped
from toolkit.run import Run

# About the rounding error of a long sum in float32, such as a batch norm's variance.
_JITTER = 1e-5


class Observer:
    """Watches one `Run` from its `resume` on.

    Args:
        name: The run's, in the trace.
        run: The run, just resumed.
        config: The config that the script gave it, which the loop may read instead of the run's.
        plan: This launch's.
    """

    def __init__(self, name: str, run: Run, config: RunConfig, plan: Plan) -> None:
        self.name, self.run, self._plan = name, run, plan
        self.draws = NeutralDraws()
        self._config = config
        self._networks = {key: unwrapped(module) for key, module in run._state.modules.items()}
        self._updates = 0
        self._has_begun = False
        self._validates = run.config.validate_every > 0
        # Validate, save a step later, and be killed a step after that.
        self._save_tick = max(min(plan.steps, run.config.steps - run.clock.step) // 2, 1)

        path = plan.trace_file(processes.rank())
        earlier, self._writer = Trace.read(path), TraceWriter(path)
        ticks = {step: tick for (run_name, tick), step in earlier.steps.items() if run_name == name}
        self.tick = ticks.get(run.clock.step, 0)
        self._awaits_kill = plan.is_killed and name not in earlier.killed
        if name in earlier.killed:
            self._save_tick = earlier.killed[name] - 1
            self._writer.add("resumed", {name: earlier.resumed.get(name, self.tick)})
        if plan.is_jittered:
            self._jitter_weights()
        if not self.tick:
            self._writer.add("steps", {(name, 0): run.clock.step})
            self._record_weights()
        self._cleanup = ExitStack()
        # The script may make a later run's config from this one's.
        self._cleanup.callback(vars(config).update, dict(vars(config)))
        if plan.is_neutral:
            self._cleanup.enter_context(self.draws)
        self._steer()

    def close(self) -> None:
        self._cleanup.close()

    def record(self, kind: str, value: Any, name: str = "", ahead: int = 0) -> None:
        """Record `value` under the step just ticked or, with `ahead=1`, the one under way."""
        named = ((key, summarise(leaf)) for key, leaf in leaves(value, name))
        self._writer.record(self.name, self.tick + ahead, kind, named)

    def watch_batches(
        self, load: Callable[..., Any], transform: Transform | None, collate: Collate
    ) -> Iterator[Any]:
        """Yield the batches of `load(transform, collate)`, and record each with its samples."""
        checksums: Counter[str] = Counter()

        def watched(item: Any, draw: Draw) -> Any:
            sample = transform(item, draw) if transform else item
            # A sum, so that the processes' shares add up to one process's batch.
            checksums.update({name: summarise(leaf).checksum for name, leaf in leaves(sample)})
            return sample

        def neutral(samples: list[Any]) -> Any:
            return collate_globally(collate, samples, self.run.offsets, self.tick)

        self.begin_step()
        self.draws.is_paused = True
        with closing(load(watched, neutral if self._plan.is_neutral else collate)) as batches:
            for batch in batches:
                named = ((key, Summary(total, np.empty(0), 0)) for key, total in checksums.items())
                self._writer.record(self.name, self.tick + 1, "sample", named)
                self.record("batch", batch, ahead=1)
                self._record_sums("batch sum", batch, "")
                checksums.clear()
                if self._plan.is_neutral:
                    self.draws.begin_step(self.tick)
                self.draws.is_paused = False
                yield batch
                self.begin_step()
                self.draws.is_paused = True

    def begin_step(self) -> None:
        """Note the loop's variables, where a launch starts and where a resumed one does."""
        if not self._has_begun and self.tick in (0, self._save_tick):
            self._has_begun = True
            self._writer.add("variables", {(self.name, self.tick): loop_variables()})

    def watch_forward(self, module: nn.Module, inputs: Any, outputs: Any) -> None:
        for name, network in self._networks.items():
            if module is network and torch.is_grad_enabled() and not self._updates:
                self._record_sums("input", inputs, name)
                self._record_sums("output", outputs, name)

    def _record_sums(self, kind: str, value: Any, name: str) -> None:
        """Sums over the batch axis, so that the processes' shares add up."""
        sums = {
            key: leaf.detach().float().square().sum(0)
            for key, leaf in leaves(value)
            if torch.is_tensor(leaf) and leaf.ndim and not leaf.is_complex()
        }
        self.record(kind, sums, name, ahead=1)

    def watch_update(self, optimizer: torch.optim.Optimizer) -> None:
        """Record the learning rates and the gradients. Then save those, or follow the saved."""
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
        self.record("learning rate", lrs, ahead=1)
        self.record("gradient", gradients, ahead=1)

        plan, file = self._plan, f"gradients-{self.name}-{self.tick}-{self._updates}.pt"
        self._updates += 1
        if plan.follows and (plan.follows / file).exists():
            for name, saved in torch.load(plan.follows / file, weights_only=True).items():
                if name in gradients and gradients[name].shape == saved.shape:
                    gradients[name].detach().copy_(saved)
        elif not (plan.follows or plan.is_killed):
            torch.save(gradients, plan.folder / file)

    def watch_tick(self) -> None:
        self.tick, self._updates = self.tick + 1, 0
        self.draws.end_step()
        self.draws.is_paused = True  # No exception covers a draw in evaluation.
        self._writer.add("draws", self.draws.used)
        self._writer.add("steps", {(self.name, self.tick): self.run.clock.step})
        self.record("clock", self.run.clock.step, "step")
        if self._awaits_kill and self.tick > self._save_tick:
            self._writer.add("killed", {self.name: self.tick})
            self.run._saver.wait()  # For the checkpoint, and for the other process's trace.
            os.kill(os.getpid(), signal.SIGKILL)
        if self.tick > self._plan.steps:  # The loop does not ask the run when to stop.
            raise SystemExit
        self._steer()

    def end_step(self) -> None:
        """Record what a checkpoint would hold now."""
        self._record_weights()
        others = self.run._state._others
        self.record("state", {name: stateful.state_dict() for name, stateful in others.items()})
        self._has_begun = False
        self.draws.is_paused = self.tick >= self._plan.steps

    def _jitter_weights(self) -> None:
        generator = torch.Generator().manual_seed(0)
        for network in self._networks.values():
            for parameter in network.parameters():
                if parameter.is_floating_point():
                    noise = torch.randn(parameter.shape, generator=generator)
                    parameter.detach().mul_(1 + _JITTER * noise)

    def _record_weights(self) -> None:
        self.record("weight", {key: value.state_dict() for key, value in self._networks.items()})

    def _steer(self) -> None:
        """`steps` stays as it is, so that the schedules are those of the whole run."""
        for config in (self._config, self.run.config):
            config.save_every = int(self.tick == self._save_tick)
            if self._validates:
                config.validate_every = 1 if self.tick == self._save_tick - 1 else sys.maxsize
        if self.tick >= self._plan.steps:
            self.run.finish()

"""Recording a script that has no `Run`, through torch's global hooks. Each update is a tick."""

import os
import pickle
import random
import signal
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn

from toolkit.check.trace import NO_RUN, Key, Plan, Summary, Trace, TraceWriter, leaves, summarise
from toolkit.check.working_folder import before_write, holds_checkpoint

# A long script is stopped after so many seconds of training, and sooner if it has saved.
_MOST_SECONDS, _SECONDS_IF_SAVED = 60, 10
# For each audit event that changes files, how many of its arguments are paths.
_PATH_COUNTS = {"open": 1, "os.mkdir": 1, "os.remove": 1, "os.rename": 2, "shutil.rmtree": 1}


class UpdateRecorder:
    """It watches a script's updates and saves, in the working folder, until it is stopped."""

    def __init__(self, plan: Plan, writer: TraceWriter, earlier: Trace) -> None:
        self._plan, self._writer, self._earlier, self._home = plan, writer, earlier, Path.cwd()
        self._killed_at, self._tick, self._started = earlier.killed.get(NO_RUN, 0), 0, 0.0
        self._saves: dict[int, bool] = {}
        self._names: dict[int, str] = {}
        self._rows: tuple[int, ...] = ()
        self._generators, self.is_on = _generator_states(), True
        os.chdir(plan.mirrored(self._home))
        tempfile.tempdir = str(plan.folder)
        sys.addaudithook(self._audit)
        # These two write from compiled code, which raises no audit event.
        torch.save = self._watch(torch.save)
        safetensors.torch.serialize_file = self._watch(safetensors.torch.serialize_file)

    def stop(self) -> None:
        if self.is_on:
            os.chdir(self._home)
        self.is_on = False

    def after_forward(self, module: nn.Module, args: Any) -> None:
        # An outer module ends later, so its names prevail.
        named = module.named_parameters(type(module).__name__)
        self._names |= {id(parameter): name for name, parameter in named}
        if not self._rows and args and torch.is_tensor(args[0]) and args[0].ndim:
            self._rows = tuple(summarise(row).checksum for row in args[0][:256])

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        weights = self._summarise(optimizer, "data")
        if not self._tick:
            self._started, self._tick = time.monotonic(), self._resumed_tick(weights)
        self._tick += 1
        self._writer.record(NO_RUN, self._tick, "starting weight", weights)
        if self._has_seen_enough():
            raise SystemExit
        lrs = [float(group.get("lr") or 0) for group in optimizer.param_groups]
        self._writer.record(NO_RUN, self._tick, "learning rate", lrs)

    def after_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Record the gradients only now, as Lightning computes them inside the optimiser's step."""
        if not self.is_on:
            return
        self._writer.record(NO_RUN, self._tick, "gradient", self._summarise(optimizer, "grad"))
        self._writer.record(NO_RUN, self._tick, "weight", self._summarise(optimizer, "data"))
        before, self._generators = self._generators, _generator_states()
        self._writer.add("generators", {self._tick: self._generators - before})
        self._writer.add("rows", {self._tick: self._rows})
        self._rows, saved = (), max(self._saves, default=0)
        if any(self._killed_at <= tick <= saved for tick in self._plan.kills_after):
            self._writer.add("killed", {NO_RUN: self._tick})
            os.killpg(0, signal.SIGKILL)  # The loader's workers die too.

    def _resumed_tick(self, weights: dict[str, Summary]) -> int:
        """Tell from the weights how many updates the loaded checkpoint had behind it."""
        if not self._killed_at:
            return 0
        seen, resumed = self._earlier.summaries, self._killed_at - 1
        for tick in range(self._killed_at):
            olds = [seen.get(Key(NO_RUN, tick + 1, "starting weight", key)) for key in weights]
            if [old and old.checksum for old in olds] == [new.checksum for new in weights.values()]:
                resumed = tick
        self._writer.add("resumed", {NO_RUN: resumed})
        return resumed or sys.exit()

    def _has_seen_enough(self) -> bool:
        if self._plan.updates:
            return self._tick > self._plan.updates
        saved = min(filter(self._saves.get, self._saves), default=self._tick)
        seconds = _SECONDS_IF_SAVED if self._tick > saved + self._plan.steps else _MOST_SECONDS
        return self._tick > self._plan.steps and time.monotonic() > self._started + seconds

    def _summarise(self, optimizer: torch.optim.Optimizer, part: str) -> dict[str, Summary]:
        """Summarise by position, as the names depend on which modules a launch has called yet."""
        parameters = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        return {
            f"params.{index}": summarise(tensor)._replace(label=self._names.get(id(parameter), ""))
            for index, parameter in enumerate(parameters)
            if parameter.requires_grad and (tensor := getattr(parameter, part)) is not None
        }

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        is_change = self.is_on and (event != "open" or args[2] & (os.O_WRONLY | os.O_RDWR))
        for name in args[: _PATH_COUNTS.get(event, 0)] if is_change else ():
            if isinstance(name, str | os.PathLike):
                # Making a folder harms nothing that it holds already.
                is_checkpoint = holds_checkpoint(Path(name), looks_inside=event != "os.mkdir")
                before_write(self._plan, Path(name), is_checkpoint, removes=event == "os.remove")
                if is_checkpoint and event == "open":
                    self._note_save(None)

    def _watch(self, save: Callable[..., None]) -> Any:
        def watched(obj: Any, f: Any, *args: Any, **options: Any) -> None:
            if self.is_on and isinstance(f, str | os.PathLike):
                before_write(self._plan, Path(f), is_checkpoint=True)
            save(obj, f, *args, **options)
            self._note_save(obj)

        return watched

    def _note_save(self, contents: Any) -> None:
        if self._tick:
            named = dict(leaves(contents))
            has_optimizer = any("param_groups" in name for name in named)
            self._saves[self._tick] = has_optimizer or self._saves.get(self._tick, False)
            self._writer.add("saves", {self._tick: self._saves[self._tick]})
            weights = {name: leaf for name, leaf in named.items() if _is_weight(leaf)}
            self._writer.record(NO_RUN, self._tick, "saved tensor", weights)


def _is_weight(leaf: Any) -> bool:
    return torch.is_tensor(leaf) and leaf.ndim > 0 and leaf.is_floating_point()


def _generator_states() -> set[tuple[str, int]]:
    states = torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()
    checksums = [zlib.crc32(pickle.dumps(state)) for state in states]
    return set(zip(("torch's", "NumPy's", "Python's"), checksums, strict=True))

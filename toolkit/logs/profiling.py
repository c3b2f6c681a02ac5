"""`--profile`: a trace of a few steps, and a summary of where their time and memory go."""

import time
from contextlib import ExitStack

from accelerate import Accelerator
from accelerate.utils import ProfileKwargs
from tabulate import tabulate

from toolkit.clock import Clock
from toolkit.config.run_config import RunConfig
from toolkit.console import logger
from toolkit.logs.progress import Throughput

# The first steps compile, choose kernels and capture graphs.
_WARM_UP_STEPS = 5
_ROWS = 10


class Profile:
    """A trace of `config.profile` steps of the loop that `clock` counts."""

    def __init__(
        self, config: RunConfig, clock: Clock, accelerator: Accelerator, pace: Throughput
    ) -> None:
        self._accelerator, self._pace, self._folder = accelerator, pace, config.folder / "profile"
        self._device = "device" if accelerator.device.type == "cuda" else "cpu"
        self._wanted, self._last_step, self._clock = config.profile, config.steps, clock
        self._steps = -1 - _WARM_UP_STEPS
        self._open: ExitStack | None = None

    def begin_step(self) -> None:
        """Start or end the trace, if it is time. Every process must call it."""
        self._steps += 1
        tick = max(self._clock.step - self._clock.previous_step, 1)
        if self._steps < 0 and 0 < self._last_step - self._clock.step <= tick * self._wanted:
            self._steps = 0  # The run is too short to warm up.
        if self._steps == 0:
            activities = ["cpu", "cuda"] if self._device == "device" else ["cpu"]
            options = ProfileKwargs(activities, profile_memory=True, output_trace_dir=self._folder)
            self._open = ExitStack()
            self._profiler = self._open.enter_context(self._accelerator.profile(options))
            self._started, self._waited = time.perf_counter(), self._pace.waited
        elif self._steps == self._wanted:
            self.finish()

    def finish(self) -> None:
        """Write any open trace, and print the costliest operators. Every process must call it."""
        trace, self._open = self._open, None
        if not trace:
            return
        seconds, steps = time.perf_counter() - self._started, max(self._steps, 1)
        waited = (self._pace.waited - self._waited) / seconds
        trace.close()
        rows = [
            (
                event.key[:50],
                getattr(event, f"self_{self._device}_time_total") / 1e3 / steps,
                max(getattr(event, f"self_{self._device}_memory_usage"), 0) / 2**20 / steps,
            )
            for event in self._profiler.key_averages()
        ]
        slowest, largest = (sorted(rows, key=lambda row: -row[by]) for by in (1, 2))  # type: ignore[operator]
        shown = dict.fromkeys(slowest[:_ROWS] + largest[: _ROWS // 2])
        logger.info(
            f"profile: {1e3 * seconds / steps:,.1f} ms a step over {steps} steps, {waited:.0%} of "
            f"it waiting for data. The trace is in {self._folder}\n"
            + tabulate(list(shown), ["operator", "ms a step", "MiB allocated"], floatfmt=".2f")
        )

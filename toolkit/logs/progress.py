"""Training progress: a bar in a terminal or notebook, and a line now and then in a file."""

import sys
import time
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import TypeVar

from tqdm import tqdm

from toolkit.console import is_notebook, logger
from toolkit.distributed.processes import cores_per_process

_SECONDS_BETWEEN_LINES, _SECONDS_BEFORE_FORECAST = 30, 5
_LINE = "{desc}: step {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]"
T = TypeVar("T")
# The loader is called the bottleneck if it takes this share of this many seconds.
_TOO_MUCH_WAITING, _EVIDENCE_SECONDS = 0.25, 30


class Progress:
    """The progress display of the run `name`, from `step` to `steps`."""

    later_work = 0.0
    """The work of the stages that follow, as a multiple of this one's. A forecast resets it."""

    def __init__(self, name: str, step: int, steps: int) -> None:
        self._name, self._first, self._steps = name, step, steps
        self._started = self._shown = time.time()
        self._warm: tuple[float, int] | None = None
        self._bar: tqdm | None = None
        if sys.stderr.isatty() or is_notebook():
            self._bar = tqdm(
                desc=name,
                initial=step,
                total=steps,
                unit="step",
                smoothing=0.05,
                mininterval=0.2,
                maxinterval=60,
                dynamic_ncols=True,
            )

    def show(self, step: int, details: Callable[[], str]) -> None:
        """Show the step.

        `details` is called only when it will be seen, since it would slow a small step.
        """
        now, step = time.time(), min(step, self._steps)
        is_last = step == self._steps
        if Progress.later_work:
            self._forecast(now, step)
        if self._bar is not None:
            if is_last or now - self._bar.last_print_t >= self._bar.mininterval:
                self._bar.set_postfix_str(details(), refresh=False)
            self._bar.update(step - self._bar.n)
        elif is_last or now - self._shown >= _SECONDS_BETWEEN_LINES:
            self._shown = now
            line = tqdm.format_meter(
                step,
                self._steps,
                now - self._started,
                prefix=self._name,
                unit="step",
                bar_format=_LINE,
                postfix=details(),
                initial=self._first,
            )
            print(line, file=sys.stderr, flush=True)

    def _forecast(self, now: float, step: int) -> None:
        """Give the time left for all stages. The first step is not timed, since it is slow."""
        then, step_then = self._warm = self._warm or (now, step)
        if now - then >= _SECONDS_BEFORE_FORECAST and step - step_then >= 3:
            steps_left = self._steps * (1 + Progress.later_work) - step
            minutes = (now - then) / (step - step_then) * steps_left / 60
            left = f"{minutes:.0f} min" if minutes < 120 else f"{minutes / 60:,.0f} hours"
            logger.info(f"time left for all stages, at this rate: about {left}")
            Progress.later_work = 0.0

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class Throughput:
    def __init__(self) -> None:
        self.waited = 0.0
        """The seconds spent waiting for batches so far."""
        self._window = (perf_counter(), 0, 0.0)

    def restart(self, samples: int) -> None:
        self._window = (perf_counter(), samples, self.waited)

    def timed(self, batches: Iterator[T], advice: str) -> Iterator[T]:
        """Yield `batches`, and time the wait for each.

        The first is not timed, since it waits for the workers to start.
        """
        yield next(batches)
        since, waited_then = perf_counter(), self.waited
        while True:
            asked = perf_counter()
            if advice and asked - since > _EVIDENCE_SECONDS:
                share = (self.waited - waited_then) / (asked - since)
                if share > _TOO_MUCH_WAITING:
                    logger.warning(f"training waits for data {share:.0%} of the time. {advice}")
                    advice = ""
                since, waited_then = asked, self.waited
            batch = next(batches)
            self.waited += perf_counter() - asked
            yield batch

    def read(self, samples: int) -> dict[str, float]:
        """Return the speed since the last reading, with validation and saves included."""
        then, samples_then, waited_then = self._window
        self.restart(samples)
        seconds = self._window[0] - then
        waiting = {"data_wait": (self.waited - waited_then) / seconds} if self.waited else {}
        return {"samples_per_second": (samples - samples_then) / seconds, **waiting}


def loader_advice(workers: int) -> str:
    cores = cores_per_process()
    if workers < cores - 1:
        return f"The loader is the bottleneck: raise --workers from {workers}, to at most {cores}"
    return (
        f"The loader is the bottleneck, with {workers} workers on {cores} cores: give the job "
        "more cores, or shrink the files, or move them to a faster disk"
    )

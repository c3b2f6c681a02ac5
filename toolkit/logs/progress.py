"""Training progress: a bar in a terminal or notebook, and a line now and then in a file."""

import sys
import time
from collections.abc import Callable

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 30
_LINE = "{desc}: step {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]"


class Progress:
    """Of the run `name`, from `step` to `steps`."""

    def __init__(self, name: str, step: int, steps: int) -> None:
        self._name, self._first, self._steps = name, step, steps
        self._started = self._shown = time.time()
        self._bar: tqdm | None = None
        if sys.stderr.isatty() or "ipykernel" in sys.modules:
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
        """`details` is called only when it will be seen, since it would slow a small step."""
        now, step = time.time(), min(step, self._steps)
        is_last = step == self._steps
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

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

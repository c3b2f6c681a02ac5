"""When a run should save and stop before its end: on a signal, or in time for a queue's limit."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, ClassVar

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
# Of the time limit, this share is kept in hand for the last save.
_RESERVE = 0.01
_starts: list[float] = []
_handed_on: list[float] = []


@contextmanager
def time_limit(start: float | None = None, hands_on: bool = False) -> Iterator[None]:
    """Count `max_hours` from the monotonic time `start`, or now, unless a count has begun.

    With `hands_on` the next count goes on from this one, as a run's does from its stages'.
    """
    _starts.append(_handed_on.pop() if _handed_on else start or time.monotonic())
    try:
        yield
    finally:
        began = _starts.pop()
    _handed_on.extend([began] * hands_on)


class StopRequest:
    """A context in which a stop signal is only noted. A second Ctrl-C stops at once."""

    has_stopped_worker: ClassVar[bool] = False
    """Whether a run has stopped in this notebook worker, which must return instead of exiting."""

    def __init__(self, max_hours: float = 0) -> None:
        self._signal_name: str | None = None
        self._received_at = 0.0
        self._previous: dict[signal.Signals, Any] = {}
        self._limit = 3600 * max_hours
        self._asked_at, self._longest_gap = time.monotonic(), 0.0

    def __enter__(self) -> "StopRequest":
        self._asked_at = time.monotonic()
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())

    @property
    def is_pending(self) -> bool:
        """Whether a signal has come, or the time is up."""
        return bool(
            self._signal_name or (_starts and 0 < self._limit < time.monotonic() - _starts[0])
        )

    def reason(self) -> str | None:
        """Return the reason to stop now, if any.

        Ask after each step: the longest gap so far must fit twice more.
        """
        if self._signal_name or not self._limit:
            return self._signal_name
        before, self._asked_at = self._asked_at, time.monotonic()
        self._longest_gap = max(self._longest_gap, self._asked_at - before)
        left = self._limit * (1 - _RESERVE) - (self._asked_at - _starts[0])
        return "max_hours" if left < 2 * self._longest_gap else None

    def _note(self, number: int, _: FrameType | None) -> None:
        if self._signal_name is None:
            self._signal_name, self._received_at = signal.Signals(number).name, time.monotonic()
        # A launcher passes the terminal's Ctrl-C on, so one key press can arrive twice.
        elif number == signal.SIGINT and time.monotonic() - self._received_at > 0.5:
            raise KeyboardInterrupt

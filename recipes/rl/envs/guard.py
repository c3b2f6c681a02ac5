"""Naming the user's environment, expert or network when it fails or hangs."""

import functools
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from recipes.rl.config import Config
from recipes.rl.spaces import EnvError, Observations
from toolkit import Crash, UserError

# A timeout is counted in this many waits, so that any time spent suspended counts as just one.
TICKS = 10
_ticks_left = TICKS


class _Timeout(BaseException):
    """An alarm. It is no `Exception`, so that the environment's own handlers let it through."""


def _tick(*_: object) -> None:
    global _ticks_left
    _ticks_left -= 1
    if not _ticks_left:
        raise _Timeout


def timeout_error(env: str, timeout: float) -> Crash:
    return Crash(
        f"the environment {env} gave no answer for {timeout:g} s; if it is only slow, "
        "raise --timeout"
    )


@contextmanager
def blamed(subject: str) -> Iterator[None]:
    """Name `subject` in an error. A broken contract is a `UserError`; a bug keeps its traceback."""
    try:
        yield
    except UserError:
        raise
    except EnvError as error:
        raise UserError(f"{subject} {error}") from None
    except SystemExit as error:  # Its status could pass for success.
        raise RuntimeError(f"{subject} called exit") from error
    except Exception as error:
        error.add_note(f"This came from {subject}.")
        raise


@contextmanager
def guarded(env: str, timeout: float) -> Iterator[None]:
    """Run an environment's code. Only the main thread can be interrupted after `timeout`."""
    global _ticks_left
    is_timed = timeout > 0 and threading.current_thread() is threading.main_thread()
    if is_timed:
        _handle_alarms()
        _ticks_left = TICKS
        signal.setitimer(signal.ITIMER_REAL, timeout / TICKS, timeout / TICKS)
    try:
        with blamed(f"the environment {env}"):
            yield
    except _Timeout:
        raise timeout_error(env, timeout) from None
    finally:
        if is_timed:
            signal.setitimer(signal.ITIMER_REAL, 0)


@functools.cache
def _handle_alarms() -> None:
    """Set the handler once, because that costs as much as a step of a simple environment."""
    signal.signal(signal.SIGALRM, _tick)


def require_valid(observations: Observations, config: Config) -> Observations:
    """Return `observations`, or refuse values that lie outside their spaces."""
    with blamed(f"the environment {config.env}"):
        config.spaces.check_values(observations)
    return observations

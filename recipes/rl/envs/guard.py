"""Turning a crash or a hang in the user's environment, expert or network into one message."""

import functools
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from recipes.rl.config import Config
from recipes.rl.spaces import EnvError, Observations
from toolkit import UserError


class _Timeout(BaseException):
    """An alarm. It is no `Exception`, so that the environment's own handlers let it through."""


def _interrupt(*_: object) -> NoReturn:
    raise _Timeout


def timeout_error(env: str, timeout: float) -> UserError:
    return UserError(
        f"the environment {env} gave no answer for {timeout:g} s; if it is only slow, "
        "raise --timeout"
    )


@contextmanager
def blamed(subject: str) -> Iterator[None]:
    """Turn an error in the block into a `UserError` that names `subject` and the failing line."""
    try:
        yield
    except UserError:
        raise
    except EnvError as error:
        raise UserError(f"{subject} {error}") from None
    except (Exception, SystemExit) as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{type(error).__name__}: {error} ({place.filename}, line {place.lineno})"
        raise UserError(f"{subject} crashed with {cause}") from error


@contextmanager
def guarded(env: str, timeout: float) -> Iterator[None]:
    """Run an environment's code. Only the main thread can be interrupted after `timeout`."""
    is_timed = timeout > 0 and threading.current_thread() is threading.main_thread()
    if is_timed:
        _handle_alarms()
        signal.setitimer(signal.ITIMER_REAL, timeout)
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
    signal.signal(signal.SIGALRM, _interrupt)


def require_valid(observations: Observations, config: Config) -> Observations:
    """Return `observations`, or refuse values that lie outside their spaces."""
    with blamed(f"the environment {config.env}"):
        config.spaces.check_values(observations)
    return observations

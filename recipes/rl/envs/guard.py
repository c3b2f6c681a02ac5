"""Turning an environment's crash or silence into one message."""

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


class _Silence(BaseException):
    """Not an `Exception`, so that the environment's own handlers let it through."""


def _interrupt(*_: object) -> NoReturn:
    raise _Silence


@functools.cache
def _handle_alarms() -> None:
    """Once, because setting a handler costs as much as a step of a simple environment."""
    signal.signal(signal.SIGALRM, _interrupt)


def require_valid(observations: Observations, config: Config) -> Observations:
    try:
        config.spaces.check_values(observations)
    except EnvError as error:
        raise UserError(f"the environment {config.env} {error}") from None
    return observations


def silence(env: str, timeout: float) -> UserError:
    return UserError(
        f"the environment {env} gave no answer for {timeout:g} s; if it is only slow, "
        "raise --timeout"
    )


def cause_of(error: BaseException) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({place.filename}, line {place.lineno})"


@contextmanager
def guarded(env: str, timeout: float) -> Iterator[None]:
    """Run an environment's code. Only the main thread can be interrupted after `timeout`."""
    is_timed = timeout > 0 and threading.current_thread() is threading.main_thread()
    if is_timed:
        _handle_alarms()
        signal.setitimer(signal.ITIMER_REAL, timeout)
    try:
        yield
    except UserError:
        raise
    except _Silence:
        raise silence(env, timeout) from None
    except EnvError as error:
        raise UserError(f"the environment {env} {error}") from None
    except (Exception, SystemExit) as error:
        raise UserError(f"the environment {env} crashed with {cause_of(error)}") from error
    finally:
        if is_timed:
            signal.setitimer(signal.ITIMER_REAL, 0)

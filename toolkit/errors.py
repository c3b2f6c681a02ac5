"""Mistakes that a user can mend, and how they reach the terminal."""

import multiprocessing
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from toolkit.console import is_main_process, logger

_PATIENCE_SECONDS = 20


class UserError(Exception):
    """A problem with the user's input or machine. Its message names the cause and the way on."""

    def _render_traceback_(self) -> list[str]:
        """What a notebook shows."""
        return [f"error: {self}"]


class Stopped(SystemExit):
    """Training saved and stopped on request. Left uncaught, it ends the program with status 0."""


class StoppedCell(KeyboardInterrupt):
    """The same in a notebook, where it ends only the cell."""

    def _render_traceback_(self) -> list[str]:
        return ["Stopped and saved. Run the cell again to go on."]


def stop_program() -> NoReturn:
    is_cell = "ipykernel" in sys.modules and multiprocessing.parent_process() is None
    raise StoppedCell if is_cell else Stopped


def require(condition: object, message: str) -> None:
    """Raise `UserError(message)` unless `condition` holds."""
    if not condition:
        raise UserError(message)


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Turn a `UserError` into one line on stderr and exit status 2, and Ctrl-C into 130."""
    try:
        yield
    except KeyboardInterrupt:
        logger.info("stopped at once, without saving")
        raise SystemExit(130) from None
    except UserError as error:
        if not is_main_process():
            # The main process usually has the same error. Give it time to print that and
            # exit, which ends this process too, so that the message appears only once.
            time.sleep(_PATIENCE_SECONDS)
        print(f"error: {error}", file=sys.stderr, flush=True)
        raise SystemExit(2) from None

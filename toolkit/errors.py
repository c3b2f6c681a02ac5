"""Mistakes that a user can mend, and how they reach the terminal."""

import multiprocessing
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from tqdm import tqdm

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
    if not condition:
        raise UserError(message)


def is_main_process() -> bool:
    """Read from the launcher's environment, so it answers before any Accelerator exists."""
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    """Print on the main process only, without tearing a progress bar."""
    if is_main_process():
        tqdm.write(message)
        sys.stdout.flush()


def warn(message: str, *, on_any_process: bool = False) -> None:
    if on_any_process or is_main_process():
        tqdm.write(f"warning: {message}", file=sys.stderr)


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Turn a `UserError` into one line on stderr and exit status 2, and Ctrl-C into 130."""
    try:
        yield
    except KeyboardInterrupt:
        say("stopped at once, without saving")
        raise SystemExit(130) from None
    except UserError as error:
        if not is_main_process():
            # Usually the main process has the same error, and its exit ends this one unheard.
            time.sleep(_PATIENCE_SECONDS)
        print(f"error: {error}", file=sys.stderr, flush=True)
        raise SystemExit(2) from None

"""Mistakes that a user can mend, and how they reach the terminal."""

import errno
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from toolkit.console import is_main_process, logger

_PATIENCE_SECONDS = 20
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_BAD_PLACE = (errno.EACCES, errno.EROFS, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOTDIR)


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


def require_no_dangling_link(path: Path) -> None:
    """Refuse `path` if it, or a folder above it, is a link that leads nowhere."""
    for place in (path, *path.parents):
        if os.path.islink(place) and not place.exists():  # noqa: PTH114  (Path's may raise.)
            raise UserError(f"{place} is a link to {place.readlink()}, which does not exist")


@contextmanager
def file_problems_as_user_errors() -> Iterator[None]:
    """Turn a full disk, a refused permission or a dangling link into a `UserError`.

    Any other `OSError`, such as a missing file, may be a fault in the code and keeps its traceback.
    """
    try:
        yield
    except OSError as error:
        path = error.filename if isinstance(error.filename, str | Path) else None
        if error.errno in NO_ROOM:
            raise UserError(f"cannot write {path or 'a file'}: {error.strerror}") from None
        if path and error.errno in _BAD_PLACE:
            raise UserError(f"cannot use {path}: {error.strerror}") from None
        if path:
            require_no_dangling_link(Path(path))
        raise


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Turn a `UserError` into one line on stderr and exit status 2, and Ctrl-C into 130."""
    try:
        with file_problems_as_user_errors():
            yield
    except KeyboardInterrupt as error:
        sys.last_value = error  # As for an uncaught error, so that exit handlers can tell.
        logger.info("stopped at once, without saving")
        raise SystemExit(130) from None
    except UserError as error:
        sys.last_value = error
        if not is_main_process():
            # The main process usually has the same error. Give it time to print that and
            # exit, which ends this process too, so that the message appears only once.
            time.sleep(_PATIENCE_SECONDS)
        print(f"error: {error}", file=sys.stderr, flush=True)
        raise SystemExit(2) from None

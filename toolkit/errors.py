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

from toolkit.console import is_main_process, is_notebook, logger

MISTAKE, UNFINISHED = 2, 75
"""The exit statuses for a `UserError`, and for a run that has saved and stopped before its end."""
_PATIENCE_SECONDS = 20
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_BAD_PLACE = (errno.EACCES, errno.EROFS, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOTDIR)
_MEMORY_ADVICE = (
    "the run is out of memory. Raise --accumulate or set it to auto, use --precision bf16, or "
    "start a run with a smaller --batch_size or input size"
)
# torch reports each of these as a plain RuntimeError, so only its words tell them apart.
_ADVICE_BY_WORDS = {
    "can't allocate memory": _MEMORY_ADVICE,
    "out of memory": _MEMORY_ADVICE,
    "mark a variable ready only once": (
        "DDP saw a parameter's gradient twice, as it does with reentrant gradient checkpointing. "
        "Checkpoint with use_reentrant=False, or pass "
        "Run(config, ddp_options={'find_unused_parameters': False})"
    ),
    "finished reduction in the prior iteration": (
        "DDP is waiting for gradients that the last backward pass did not give. Give each forward "
        "pass of a prepared model its backward pass, evaluate inside `evaluating(model)`, and "
        "leave find_unused_parameters on if some parameters go unused"
    ),
}


class UserError(Exception):
    """A problem with the user's input or machine. Its message names the cause and the way on."""

    status = MISTAKE

    def _render_traceback_(self) -> list[str]:
        """Return the one line that a notebook shows in place of a traceback."""
        return [f"error: {self}"]


class Crash(UserError):
    """A fault that may not come again, such as a dead worker. `--restarts` goes on after it."""

    status = 1


class OutOfMemory(UserError):
    """The host or the device has refused an allocation."""


class Diverged(UserError):
    """A loss or a weight that is not finite."""


class Stopped(SystemExit):
    """The exit after a stop request, once the run has saved."""


class StoppedCell(KeyboardInterrupt):
    """A notebook's form of `Stopped`, which ends only the cell."""

    def _render_traceback_(self) -> list[str]:
        return ["Stopped and saved. Run the cell again to go on."]


def stop_program() -> NoReturn:
    is_cell = is_notebook() and multiprocessing.parent_process() is None
    raise StoppedCell if is_cell else Stopped(UNFINISHED)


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
    """Turn a `UserError` into one line on stderr and its exit status, and Ctrl-C into 130."""
    try:
        with file_problems_as_user_errors():
            yield
    except KeyboardInterrupt as error:
        sys.last_value = error  # Exit handlers look here to tell whether the program failed.
        logger.info("stopped at once, without saving")
        raise SystemExit(130) from None
    except UserError as error:
        sys.last_value = error
        if not is_main_process():
            # The main process usually has the same error. Give it time to print that and
            # exit, which ends this process too, so that the message appears only once.
            time.sleep(_PATIENCE_SECONDS)
        print(f"error: {error}", file=sys.stderr, flush=True)
        raise SystemExit(error.status) from None


def explained(error: BaseException | None, folder: Path, step: int) -> UserError | None:
    """Return an error with advice, if `error` in the run in `folder` is the machine's or DDP's."""
    advice = _advice_for(error, folder)
    kind: type[UserError] = OutOfMemory if advice == _MEMORY_ADVICE else UserError
    kind = Crash if advice and advice.startswith("a loader worker") else kind
    return kind(f"at step {step}, {advice}") if advice else None


def _advice_for(error: BaseException | None, folder: Path) -> str | None:
    if isinstance(error, OSError):
        is_ours = isinstance(error.filename, str) and Path(error.filename).is_relative_to(folder)
        if error.errno in (*NO_ROOM, errno.EROFS) or (error.errno == errno.EACCES and is_ours):
            cause = f"{error.filename or folder} could not be written: {error.strerror}"
            return f"{cause}. Earlier checkpoints are intact"
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return _MEMORY_ADVICE
    text = " ".join(str(error).split()) if isinstance(error, RuntimeError) else ""
    if text.startswith("DataLoader worker (pid"):
        return (
            f"a loader worker died: {text.split('. ')[0].rstrip('.')}. If memory or /dev/shm ran "
            "out, lower --workers. Run the same command to go on"
        )
    return next((advice for words, advice in _ADVICE_BY_WORDS.items() if words in text), None)

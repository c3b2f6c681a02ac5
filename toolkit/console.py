"""The `steadyloop` logger, which writes to the terminal from the main process."""

import logging
import os
import sys

from tqdm import tqdm

logger = logging.getLogger("steadyloop")
"""Information goes to stdout and warnings to stderr, from the main process alone.

Add `extra={"all_processes": True}` to a message that only the process at hand can know of.
"""


def is_main_process() -> bool:
    """Tell whether this is rank 0. It reads the environment, so it needs no Accelerator."""
    return os.environ.get("RANK", "0") == "0"


def is_notebook() -> bool:
    """Tell whether a Jupyter kernel is running. A script may have only imported its package."""
    ipython = sys.modules.get("IPython")
    return bool(ipython and hasattr(ipython.get_ipython(), "kernel"))


class _ConsoleHandler(logging.Handler):
    """A handler that writes through tqdm, so that a message does not tear a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if is_main_process() or getattr(record, "all_processes", False):
            is_problem = record.levelno >= logging.WARNING
            prefix = f"{record.levelname.lower()}: " if is_problem else ""
            tqdm.write(prefix + self.format(record), file=sys.stderr if is_problem else sys.stdout)
            sys.stdout.flush()


logger.addHandler(_ConsoleHandler())
logger.setLevel(logging.INFO)
logger.propagate = False

"""`accelerate launch`, ending with the status of its workers. `-d` starts processes through it."""

import signal
import sys

from accelerate.commands import launch
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from toolkit.errors import MISTAKE, UNFINISHED

if __name__ == "__main__":
    try:
        launch.main()
    except ChildFailedError as error:
        # The workers have said what happened. Those that the launcher ended have other statuses.
        statuses = {failure.exitcode for failure in error.failures.values()}
        if known := statuses & {MISTAKE, UNFINISHED}:
            sys.exit(min(known))
        raise
    except SystemExit as stop:
        sys.exit(UNFINISHED if stop.code == 128 + signal.SIGTERM else stop.code)

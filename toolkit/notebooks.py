"""What `notebook_launcher` needs, because it forks its workers from a kernel that has done work."""

import multiprocessing
import os

import torch

from toolkit.errors import require


def _is_launching() -> bool:
    return "NPROC" in os.environ and "NODE_RANK" in os.environ


def is_worker() -> bool:
    """Such a process gets one thread: OpenMP hangs on the threads that the fork left behind."""
    return _is_launching() and multiprocessing.parent_process() is not None


def check_fork() -> None:
    require(
        not (is_worker() and torch.cuda._is_in_bad_fork()),
        "this notebook has used the GPU, so its workers cannot. Restart the kernel, and call "
        "notebook_launcher before anything touches the GPU",
    )


def _after_fork() -> None:
    # At once, because a recipe may compute before it opens its run.
    if _is_launching():
        torch.set_num_threads(1)


os.register_at_fork(after_in_child=_after_fork)

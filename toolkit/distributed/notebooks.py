"""What `notebook_launcher` needs, because it forks its workers from a kernel that has done work."""

import os
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from toolkit.errors import require


def _is_launching() -> bool:
    return "NPROC" in os.environ and "NODE_RANK" in os.environ


def is_notebook_worker() -> bool:
    """Whether `notebook_launcher` forked this process. OpenMP hangs there on several threads."""
    return _is_launching() and "TORCHELASTIC_ERROR_FILE" in os.environ


def connect_notebook_worker(kind: str, timeout: timedelta) -> None:
    """Join a worker to the others. `kind` is its type of device."""
    require(
        not (torch.cuda._is_in_bad_fork() and torch.cuda.device_count()),
        "this notebook has used the GPU, so its workers cannot. Restart the kernel, and call "
        "notebook_launcher before anything touches the GPU",
    )
    if os.environ["WORLD_SIZE"] != os.environ["LOCAL_WORLD_SIZE"]:
        return  # Several machines have no name for their launch in common.
    # An interrupted launch's store lives on in the kernel, with its dead workers' addresses.
    launch = Path(os.environ["TORCHELASTIC_ERROR_FILE"]).parents[2].name
    store, rank, count = next(dist.rendezvous("env://"))
    backend, own_store = "nccl" if kind == "cuda" else "gloo", dist.PrefixStore(launch, store)
    dist.init_process_group(backend, store=own_store, rank=rank, world_size=count, timeout=timeout)


def _after_fork() -> None:
    # At once, because a recipe may compute before it opens its run.
    if _is_launching():
        torch.set_num_threads(1)


os.register_at_fork(after_in_child=_after_fork)

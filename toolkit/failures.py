"""Errors that come from the machine, not from the code, as advice."""

import errno
from pathlib import Path

import torch

from toolkit.errors import NO_ROOM

_FULL_OR_READ_ONLY = (*NO_ROOM, errno.EROFS)
# Only CUDA's allocator has an exception of its own.
_OUT_OF_MEMORY = ("can't allocate memory", "out of memory")


def explain(error: BaseException | None, folder: Path) -> str | None:
    if isinstance(error, OSError):
        is_ours = isinstance(error.filename, str) and Path(error.filename).is_relative_to(folder)
        if error.errno in _FULL_OR_READ_ONLY or (error.errno == errno.EACCES and is_ours):
            return (
                f"{error.filename or folder} could not be written: {error.strerror}. "
                "Earlier checkpoints are intact"
            )
    text = " ".join(str(error).split()) if isinstance(error, RuntimeError) else ""
    if text.startswith("DataLoader worker (pid"):
        return (
            f"a loader worker died: {text.split('. ')[0].rstrip('.')}. If memory or /dev/shm ran "
            "out, lower --workers. Run the same command to go on"
        )
    is_told = any(sign in text for sign in _OUT_OF_MEMORY)
    if is_told or isinstance(error, MemoryError | torch.OutOfMemoryError):
        return (
            "the run is out of memory. Raise --accumulate, use --precision bf16, or start a run "
            "with a smaller --batch_size or input size"
        )
    return None

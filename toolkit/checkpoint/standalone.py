"""Atomic checkpoints for a loop that has no `Run`."""

import shutil
from pathlib import Path
from typing import Any

from toolkit.checkpoint.discovery import checkpoint_name
from toolkit.checkpoint.state import TrainingState
from toolkit.checkpoint.storage import verify
from toolkit.clock import Clock
from toolkit.distributed import processes


def save_checkpoint(folder: str | Path, clock: Clock, /, **objects: Any) -> Path:
    """Write `folder/step-NNNNNNNN`, whole or not at all. Every process must call it.

    Args:
        folder: Where the checkpoints go. One of the same step is replaced, and none is pruned.
        clock: Saved too, and gives the step.
        **objects: As for `Run.resume`.
    """
    checkpoint = Path(folder) / checkpoint_name(clock.step)
    manifest = {"recipe": None, "step": clock.step, "clock": clock.state_dict(), "best": None}
    snapshot = TrainingState(objects).snapshot()
    snapshot.stage_shards(checkpoint, clock.step)

    def write() -> None:
        shutil.rmtree(checkpoint, ignore_errors=True)
        snapshot.write(checkpoint, None, manifest)

    processes.on_main_process(write)
    return checkpoint


def load_checkpoint(checkpoint: str | Path, clock: Clock, /, **objects: Any) -> None:
    """Verify and restore what `save_checkpoint` or a `Run` saved. Every process must call it.

    Args:
        checkpoint: Its folder, as from `newest_checkpoint`.
        clock: Set to the checkpoint's step.
        **objects: What to restore, under the names that it was saved with.
    """
    manifest = processes.on_main_process(lambda: verify(Path(checkpoint)))
    TrainingState(objects).load(Path(checkpoint))
    clock.load_state_dict(manifest["clock"])

"""A run's own checkpoints: where it starts, which is best, and saving without holding it up."""

import math
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from toolkit import files
from toolkit.checkpoint.discovery import (
    BEST,
    checkpoint_name,
    checkpoints_in_run,
    prune,
    rewind,
)
from toolkit.checkpoint.mirror import Mirror
from toolkit.checkpoint.run_folder import mark_rewound
from toolkit.checkpoint.state import TrainingState
from toolkit.checkpoint.storage import MANIFEST
from toolkit.config.loading import to_yaml
from toolkit.config.run_config import RunConfig
from toolkit.distributed import processes

_EARLY_STOP = "finished.json"


class Saver:
    """The writer of a run's checkpoints.

    Every process makes the same calls, and the main one writes.
    """

    def __init__(self, config: RunConfig, metric: str | None, better: str) -> None:
        self._run, self._metric, self._better = config.folder, metric, better
        self._sign, self._interval = 1 if better == "higher" else -1, config.validate_every
        self.mirror: Mirror | None = None
        self._best: dict[str, Any] | None = None
        self._saved_step: int | None = None
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future | None = None
        self._saved_at = time.monotonic()

    def folder_for(self, step: int) -> Path:
        return self._run / "checkpoints" / checkpoint_name(step)

    def start_from(self, checkpoint: Path | None, step: int) -> None:
        """Set aside the checkpoints after `step`, and take the best score from `checkpoint`."""

        def set_aside_later_ones() -> tuple[dict[str, Any] | None, int | None]:
            is_own = checkpoint and any(map(checkpoint.samefile, checkpoints_in_run(self._run)))
            best = checkpoint and files.read_json(checkpoint / MANIFEST)["best"]
            rewind(self._run, step if is_own else step - 1)
            mark_rewound(self._run)
            best = best if best and self.folder_for(best["step"]).is_dir() else None
            self._write_best(best)
            return best, step if is_own else None

        self._best, self._saved_step = processes.on_main_process(set_aside_later_ones)
        # With validation turned off, no later step could ever replace the earlier best.
        if self._best and not self._interval and self._best.get("validate_every", True):
            self._best = None

    def consider(self, means: Mapping[str, float], step: int) -> None:
        """Note a validation. Of equal scores, the later wins."""
        score = means.get(self._metric or "", math.nan)
        if self._sign * score >= (self._sign * self._best["value"] if self._best else -math.inf):
            self._best = {"step": step, "metric": self._metric, "value": float(score)}
            self._best |= {"better": self._better, "validate_every": self._interval}

    @property
    def has_best(self) -> bool:
        return self._best is not None

    def is_best(self, step: int) -> bool:
        return self._best is not None and self._best["step"] == step

    def is_older_than(self, minutes: float) -> bool:
        """Tell whether the last save is more than `minutes` old. With 0 it never is."""
        return 0 < 60 * minutes <= time.monotonic() - self._saved_at

    @property
    def has_failed(self) -> bool:
        """Whether the background write failed. It is set on rank 0 only."""
        return bool(self._writing and self._writing.done() and self._writing.exception())

    def begin(self, state: TrainingState, config: RunConfig, manifest: dict[str, Any]) -> None:
        """Take a snapshot, and start writing it. `wait` gives the outcome."""
        step, best = manifest["step"], self._best
        if step == self._saved_step:
            return
        self.wait()
        snapshot = state.snapshot()
        snapshot.stage_shards(self.folder_for(step), step)
        self._saved_step, self._saved_at = step, time.monotonic()

        def write() -> None:
            snapshot.write(self.folder_for(step), to_yaml(config), {**manifest, "best": best})
            self._write_best(best)
            prune(self._run, config.keep, best["step"] if best else None)
            if self.mirror:
                self.mirror.send_soon()

        if processes.rank() == 0:
            self._writing = self._writer.submit(write)

    def record_early_stop(self, step: int, steps: int) -> None:
        """Record an early stop in a file of its own.

        The checkpoint of `step` may be written already.
        """
        if processes.rank() == 0:
            files.write_json(self._run / "checkpoints" / _EARLY_STOP, {"step": step, "of": steps})

    def early_stop_at(self, step: int) -> int | None:
        """Return the number of steps that were planned, if the run stopped early at `step`."""

        def read() -> int | None:
            path = self._run / "checkpoints" / _EARLY_STOP
            if path.is_file() and (record := files.read_json(path))["step"] == step:
                return record["of"]
            path.unlink(missing_ok=True)
            return None

        return processes.on_main_process(read)

    def wait(self) -> None:
        """Wait until the last save is on the disk. If it failed, all processes raise."""
        processes.on_main_process(self._finish_writing)

    def close(self) -> None:
        self._writer.shutdown()
        self._finish_writing()

    def _finish_writing(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write_best(self, best: dict[str, Any] | None) -> None:
        path = self._run / "checkpoints" / BEST
        if best:
            files.write_json(path, best)
        else:
            path.unlink(missing_ok=True)

"""The one interface through which `steadyloop check` watches and steers a script's runs."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any


class Observer:
    """An observer that ignores everything. `toolkit.check` installs a subclass in its place."""

    def folder(self, path: Path) -> Path:
        """Return the run folder to use in place of `path`."""
        return path

    def parsed(self, config: Any) -> None:
        """See `config` as soon as a command line has made it. It may be changed in place."""

    def starting(self, config: Any) -> None:
        """See `config` before a run reads it. It may be changed in place."""

    def resumed(self, run: Any, state: Any) -> None:
        """Note that `run.resume` has restored `state`, the run's `TrainingState`."""

    def batches(self, load: Callable[..., Iterator], transform: Any, collate: Any) -> Iterator:
        """Return the training batches that `load(transform, collate)` gives."""
        return load(transform, collate)

    def evaluation_samples(self, samples: Any) -> Any:
        """Return the samples to evaluate in place of `samples`."""
        return samples

    def ticked(self, clock: Any) -> None:
        """Note that a clock has ticked."""

    def logged(self, values: Any, is_score: bool = False) -> None:
        """Note values that the loop has logged, or has reported as validation or test scores."""

    def step_ended(self) -> None:
        """Note that the loop has called `run.save_if_due`. Nothing is saved yet."""

    def closed(self, run: Any) -> None:
        """Note that the run's `with` block has ended."""


observer = Observer()

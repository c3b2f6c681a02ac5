"""The one interface through which `steadyloop check` watches and steers a script's runs."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any


class Observer:
    """Is told what a run does. This one ignores it all; `toolkit.check` installs a subclass."""

    def folder(self, path: Path) -> Path:
        """Return the run folder to use in place of `path`."""
        return path

    def starting(self, config: Any) -> None:
        """A run is about to read `config`, which may be changed in place."""

    def resumed(self, run: Any, state: Any) -> None:
        """`run.resume` has restored `state`, the run's `TrainingState`."""

    def batches(self, load: Callable[..., Iterator], transform: Any, collate: Any) -> Iterator:
        """Return the training batches that `load(transform, collate)` gives."""
        return load(transform, collate)

    def evaluation_samples(self, samples: Any) -> Any:
        """Return the samples to evaluate in place of `samples`."""
        return samples

    def ticked(self, clock: Any) -> None:
        """A clock has ticked."""

    def logged(self, values: Any, is_score: bool = False) -> None:
        """The loop has logged `values`, or reported them as validation or test scores."""

    def step_ended(self) -> None:
        """The loop has called `run.save_if_due`, and nothing is saved yet."""

    def closed(self, run: Any) -> None:
        """The run's `with` block has ended."""


observer = Observer()

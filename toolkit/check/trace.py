"""What one process of a launch saw, in order. It is written as it goes, to outlive a kill."""

import pickle
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from toolkit.check.values import Summary


class Key(NamedTuple):
    run: str
    """A script may train several runs, such as stages."""
    tick: int
    """How many times the clock has ticked, once this step is over. It may tick by many steps."""
    kind: str
    """Such as "batch", "gradient" or "weight"."""
    name: str
    occurrence: int = 0
    """Above 0 for a name that a step has met before, as when it makes several updates."""


@dataclass
class Trace:
    summaries: dict[Key, Summary] = field(default_factory=dict)
    """Of a step that was taken again after a kill, those of the second time."""
    steps: dict[tuple[str, int], int] = field(default_factory=dict)
    """The clock's step, by run and tick."""
    variables: dict[tuple[str, int], dict[str, int]] = field(default_factory=dict)
    """Checksums of the loop's variables as a step began, by run and tick."""
    killed: dict[str, int] = field(default_factory=dict)
    """The tick at which each run was killed."""
    resumed: dict[str, int] = field(default_factory=dict)
    """The tick from which each run first went on."""
    draws: dict[str, bool] = field(default_factory=dict)
    """The sources of randomness that the steps used."""

    @classmethod
    def read(cls, path: Path) -> "Trace":
        trace = cls()
        path.touch()
        with path.open("rb") as file:
            while file.peek():
                part, entries = pickle.load(file)
                getattr(trace, part).update(entries)
        return trace


class TraceWriter:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._occurrences: Counter[Key] = Counter()

    def add(self, part: str, entries: dict[Any, Any]) -> None:
        """Add `entries` to the field `part` of the trace."""
        with self._path.open("ab") as file:
            file.write(pickle.dumps((part, entries)))

    def record(self, run: str, tick: int, kind: str, named: Iterable[tuple[str, Summary]]) -> None:
        entries = {}
        for name, summary in named:
            key = Key(run, tick, kind, name)
            entries[key._replace(occurrence=self._occurrences[key])] = summary
            self._occurrences[key] += 1
        self.add("summaries", entries)

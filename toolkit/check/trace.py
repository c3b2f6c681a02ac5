"""What one process of a launch saw, in order. It is written as it goes, to outlive a kill."""

import dataclasses
import pickle
import random
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from numbers import Number
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

# A prime, so that a tensor's rows do not line up with the sketch's.
_SKETCH_SIZE = 251
# In a `Key`, the run of a script that has none.
NO_RUN = ""


class Summary(NamedTuple):
    checksum: int
    """Equal for equal bits."""
    sketch: np.ndarray
    """A count sketch (Charikar, Chen and Farach-Colton, 2002), which nearly keeps the distance
    between two arrays. A small array is its own sketch, and text has an empty one."""
    size: int
    label: str = ""
    """A better name to show than its key's."""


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
    libraries: dict[str, bool] = field(default_factory=dict)
    """The installed modules that the script has imported."""
    killed: dict[str, int] = field(default_factory=dict)
    """The tick at which each run was last killed."""
    resumed: dict[str, int] = field(default_factory=dict)
    """The tick from which each run first went on."""
    draws: dict[str, bool] = field(default_factory=dict)
    """The sources of randomness that the steps used."""
    rows: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """Without a `Run`, a checksum for each sample that an update's first layer saw."""
    generators: dict[int, set[tuple[str, int]]] = field(default_factory=dict)
    """Without a `Run`, the name and checksum of each global generator that an update drew from."""
    saves: dict[int, bool] = field(default_factory=dict)
    """Without a `Run`, the updates after which it saved, and whether that included an optimiser."""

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

    def record(self, run: str, tick: int, kind: str, value: Any, prefix: str = "") -> None:
        """Add a summary of each leaf of `value`."""
        entries = {}
        for name, leaf in leaves(value, prefix):
            summary = leaf if isinstance(leaf, Summary) else summarise(leaf)
            key = Key(run, tick, kind, name)
            entries[key._replace(occurrence=self._occurrences[key])] = summary
            self._occurrences[key] += 1
        self.add("summaries", entries)


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the arrays, numbers and text inside `value`, each under its dotted name."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {part.name: getattr(value, part.name, None) for part in dataclasses.fields(value)}
    elif isinstance(value, np.random.Generator):
        value = value.bit_generator.state
    elif isinstance(value, np.random.RandomState | torch.Generator):
        value = value.get_state()
    elif isinstance(value, random.Random):
        value = value.getstate()

    if isinstance(value, str | bytes | Number | np.ndarray | torch.Tensor | Summary):
        yield name, value
    elif hasattr(value, "__array_interface__"):  # An image.
        yield name, np.asarray(value)
    elif isinstance(value, Sequence) and all(isinstance(item, Number) for item in value):
        yield name, np.array(value, float)
    elif isinstance(value, Mapping | Sequence):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, f"{name}.{key}" if name else str(key))


def summarise(leaf: Any) -> Summary:
    array = _as_array(leaf).ravel()
    if array.dtype.kind not in "biuf":
        return Summary(zlib.crc32(repr(array.tolist()).encode()), np.empty(0), array.size)
    checksum = zlib.crc32(array.view(np.uint8).data)
    numbers = array if array.dtype.kind == "f" else array.astype(float)
    whole = array.size - array.size % _SKETCH_SIZE
    with np.errstate(all="ignore"):
        rows = numbers[:whole].reshape(-1, _SKETCH_SIZE)
        sketch = (_signs(len(rows)) @ rows).astype(float)
        sketch[: array.size - whole] += numbers[whole:]
    return Summary(checksum, np.nan_to_num(sketch[: array.size], posinf=0, neginf=0), array.size)


def _as_array(leaf: Any) -> np.ndarray:
    if not torch.is_tensor(leaf):
        return np.asarray(leaf)
    tensor = torch.empty(0) if torch.nn.parameter.is_lazy(leaf) else leaf.detach().cpu().to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return (tensor.float() if is_narrow else tensor).numpy()


@cache
def _signs(count: int) -> np.ndarray:
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), count)


@dataclass(frozen=True)
class Plan:
    script: Path
    flags: tuple[str, ...]
    steps: int
    folder: Path
    """A temporary one, for the launch's runs, traces and output."""
    resume_with: tuple[str, ...] = ()
    """Flags to add after a kill."""
    visible: frozenset[Path] = frozenset()
    """The user's files and folders that the working folder has links to."""
    processes: int = 1
    plain: bool = False
    is_killed: bool = False
    """Kill each run once, and launch again, until the script ends."""
    kills_after: tuple[int, ...] = ()
    """Without a `Run`, the saves after which to kill it, by update."""
    updates: int = 0
    """Without a `Run`, how many to take. The first launch decides that."""
    is_neutral: bool = False
    """Take the documented exceptions out of play."""
    is_jittered: bool = False
    """Move each weight as far as rounding might, to see how far that moves the gradients."""
    follows: Path | None = None
    """The folder of a launch whose gradients replace this one's, once those are recorded.

    Every step then starts from the same weights in both. Otherwise Adam would grow a rounding error
    until it could not be told from a fault."""

    def mirrored(self, path: Path) -> Path:
        """Return the stand-in for one of the user's paths. It is the same in every launch."""
        return self.folder.parent.joinpath("work", *path.parts[1:])

    def trace_file(self, rank: int) -> Path:
        return self.folder / f"trace-{rank}"

    def output_file(self, rank: int) -> Path:
        return self.folder / f"output-{rank}"

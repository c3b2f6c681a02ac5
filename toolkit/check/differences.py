"""The first place where two launches' traces part: by a bit, or by more than rounding."""

import math
import re
import sys
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from statistics import median, median_high, median_low

import numpy as np

from toolkit.check.trace import Key, Summary, Trace

# How far a value may lie from the reference, as a share of its norm, unless it is a gradient.
_TOLERANCES = {"score": 1e-3, "learning rate": 1e-6, "clock": 0.0}
_ROUNDING = 1e-4
# For values near zero, each element may also be off by this much.
_ELEMENT_FLOOR = 1e-6
# The same for a gradient in most steps, and in any one: rounding can tip a ReLU the other way.
_SYSTEMATIC, _SPORADIC = 5e-4, 0.1
# A gradient may also move this many times as far as it does when the weights are jittered.
_JITTER_MARGIN = 4
# A gradient that is zero in theory, as a bias's before a batch norm, is all rounding. So none
# counts as smaller than this share of its whole update.
_SMALLEST_GRADIENT = 0.2
# Below this share, it has no direction either.
_SMALLEST_DIRECTED = 1e-3
# These only help to find a cause.
CLUES = ("batch sum", "input", "output")
# Each process records its share of these.
_SHARED_KINDS = ("sample", *CLUES)
_TIMING = re.compile(
    r"(^|[\W_])(fps|ms|secs?|seconds?|time|speed|latency|throughput|memory)($|[\W_])"
)


@dataclass
class Difference:
    key: Key
    expected: Summary | None
    found: Summary | None
    rank: int = 0

    @property
    def distance(self) -> float | None:
        """The distance as a share of the expected norm, if both values are numbers of one shape."""
        if not (self.expected and self.found and self.expected.size == self.found.size):
            return None
        norm = _norm(self.expected.sketch)
        return _norm(self.found.sketch - self.expected.sketch) / norm if norm else None


def first_exact_difference(expected: list[Trace], found: list[Trace]) -> Difference | None:
    """Find the first value that differs at all, between launches with as many processes."""
    differences = []
    for rank, traces in enumerate(zip(expected, found, strict=True)):
        before, after = (trace.summaries for trace in traces)
        for place, key in enumerate({**before, **after}):
            old, new = before.get(key), after.get(key)
            # A script may save by the time of day, so only saves that both made are compared.
            is_equal = old.checksum == new.checksum if old and new else key.kind == "saved tensor"
            if not (is_equal or key.kind in CLUES or _is_timing(key)):
                differences.append((place, rank, Difference(key, old, new, rank)))
                break
    return min(differences)[2] if differences else None


def first_past_rounding(
    expected: Trace, found: list[Trace], kinds: Collection[str], jittered: Trace | None = None
) -> Difference | None:
    """Find the first value that differs by more than rounding, between one process and any number.

    Args:
        expected: The one process's.
        found: The other launch's, by rank.
        kinds: The kinds of value to compare.
        jittered: Shows how much this network magnifies rounding. It only widens the tolerance.
    """
    moved = _moved_gradients(expected, found if "gradient" in kinds else [], jittered or expected)
    for key, summary in expected.summaries.items():
        if key.kind not in kinds or _is_timing(key):
            continue
        parts = [trace.summaries.get(key) for trace in found]
        for rank, part in enumerate([_total(parts)] if key.kind in _SHARED_KINDS else parts):
            # A script may report its scores from the main process alone.
            is_excused = key.kind == "gradient" or (rank > 0 and key.kind == "score" and not part)
            if (key, rank) in moved or not (is_excused or _is_close(summary, part, key.kind)):
                return Difference(key, summary, part, rank)
    return None


def _moved_gradients(expected: Trace, found: list[Trace], jittered: Trace) -> set[tuple[Key, int]]:
    """Return each key and rank whose gradient is far off, or a little off in most steps.

    The error along the gradient is judged by itself too. Rounding points in no one direction, so a
    wrong scale stands out there even in a network that magnifies rounding.
    """
    noises, moved = _gradient_errors(expected, jittered), set()
    for rank, trace in enumerate(found):
        for series, errors in _gradient_errors(expected, trace).items():
            noise = [abs(error) for error in noises[series].values() if error < math.inf] or [0]
            tolerance = max(_SYSTEMATIC, _JITTER_MARGIN * median(noise))
            low, high = median_low(errors.values()), median_high(errors.values())
            if low <= tolerance and high >= -tolerance:
                sporadic = _SPORADIC if series[0] == "whole" else math.inf
                tolerance = max(sporadic, _JITTER_MARGIN * max(noise))
            moved |= {(key, rank) for key, error in errors.items() if abs(error) > tolerance}
    return moved


def _gradient_errors(expected: Trace, found: Trace) -> dict[tuple[str, ...], dict[Key, float]]:
    """Return the gradients' relative errors, "whole" and "along" them, by run and parameter."""
    gradients = {key: value for key, value in expected.summaries.items() if key.kind == "gradient"}
    squares: dict[Key, float] = defaultdict(float)
    for key, gradient in gradients.items():
        squares[key._replace(name="")] += gradient.sketch @ gradient.sketch
    errors: dict[tuple[str, ...], dict[Key, float]] = defaultdict(dict)
    for key, gradient in gradients.items():
        other, error, along = found.summaries.get(key), math.inf, 0.0
        if other and other.size == gradient.size:
            change, norm = other.sketch - gradient.sketch, _norm(gradient.sketch)
            update = squares[key._replace(name="")] ** 0.5
            error = _norm(change) / max(norm, _SMALLEST_GRADIENT * update, sys.float_info.min)
            along = change @ gradient.sketch / norm**2 if norm > _SMALLEST_DIRECTED * update else 0
        errors["whole", key.run, key.name][key] = error
        errors["along", key.run, key.name][key] = along
    return errors


def _norm(sketch: np.ndarray) -> float:
    return float(np.linalg.norm(sketch))


def _is_timing(key: Key) -> bool:
    return key.kind in ("score", "logged value") and bool(_TIMING.search(key.name.lower()))


def _total(parts: list[Summary | None]) -> Summary | None:
    present = [part for part in parts if part]
    if len({part.size for part in present}) != 1:
        return None
    sketch = np.sum([part.sketch for part in present], axis=0)
    return Summary(sum(part.checksum for part in present), sketch, present[0].size)


def _is_close(expected: Summary, found: Summary | None, kind: str) -> bool:
    if found is None or found.size != expected.size:
        return False
    if not expected.sketch.size:
        return found.checksum == expected.checksum
    floor = 0 if kind == "learning rate" else _ELEMENT_FLOOR * expected.size**0.5
    allowed = _TOLERANCES.get(kind, _ROUNDING) * _norm(expected.sketch) + floor
    return _norm(found.sketch - expected.sketch) <= allowed

"""95% confidence intervals: of a mean over seeds, and of a difference on the same samples."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from toolkit.checkpoint.model_card import headline_scores

MIN_SAMPLES = 10
_RESAMPLES, _VALUES_AT_ONCE = 2000, 1 << 22


def mean_and_margin(values: ArrayLike) -> tuple[Any, Any]:
    """Return the mean over the first axis, and half the width of its Student's t interval."""
    values = np.asarray(values, float)
    error = values.std(0, ddof=1) / np.sqrt(len(values))
    return values.mean(0), stats.t.ppf(0.975, len(values) - 1) * error


def paired_interval(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    """Bootstrap the difference of two weighted means. Each argument is `[values, weights]`."""

    def difference(indices: np.ndarray, axis: int) -> np.ndarray:
        before, after = (np.average(v[indices], axis, w[indices]) for v, w in (first, second))
        return after - before

    count = first.shape[1]
    # Plain percentiles are too narrow for few samples, so they are expanded (Hesterberg, 2015).
    reach = np.sqrt(count / (count - 1)) * stats.t.ppf(0.975, count - 1)
    return stats.bootstrap(
        (np.arange(count),),
        difference,
        n_resamples=_RESAMPLES,
        batch=max(_VALUES_AT_ONCE // count, 1),
        confidence_level=2 * stats.norm.cdf(reach) - 1,
        method="percentile",
        rng=0,
    ).confidence_interval


def paired_differences(
    first: Mapping[str, Any], second: Mapping[str, Any]
) -> dict[str, tuple[float, float, float]]:
    """Return each score's difference and its interval, for two results on the same samples.

    Scores that are no mean over samples are left out, and so are those that too few samples have.
    """
    differences = {}
    for key in filter(second.__contains__, headline_scores(first)):
        before, after = _by_sample(first, key), _by_sample(second, key)
        if before is None or after is None:
            continue
        is_scored = before[1] > 0
        if is_scored.sum() >= MIN_SAMPLES and np.array_equal(is_scored, after[1] > 0):
            low, high = paired_interval(before[:, is_scored], after[:, is_scored])
            differences[key] = second[key] - first[key], low, high
    return differences


def _by_sample(result: Mapping[str, Any], key: str) -> np.ndarray | None:
    """Return the samples' values of a score, and the weights by which they average to it."""

    def column(name: str) -> np.ndarray:
        values = (task.get(name) for task in result["tasks"])
        return np.array([one if isinstance(one, int | float) else np.nan for one in values])

    values = column(key)
    # `Evaluation.gather` reports no mean of the key that it weights by.
    candidates = [column(name) for name in result["tasks"][0] if name not in result]
    for candidate in (1.0, *candidates):
        pair = np.nan_to_num([values, np.isfinite(values) * candidate])
        if pair[1].sum() > 0 and np.isclose(np.average(pair[0], 0, pair[1]), result[key], atol=0):
            return pair
    return None

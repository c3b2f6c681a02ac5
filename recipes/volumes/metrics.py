"""Dice and the 95th-percentile Hausdorff distance of one case, at the scan's resolution."""

import math
import statistics
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.metrics import compute_hausdorff_distance


def dice(predicted: np.ndarray, truth: np.ndarray) -> float:
    overlap = np.count_nonzero(predicted & truth)
    return 2 * overlap / (np.count_nonzero(predicted) + np.count_nonzero(truth))


def hd95(predicted: np.ndarray, truth: np.ndarray, spacing: Sequence[float]) -> float:
    """In millimetres. A missed structure scores the scan's diagonal, the worst that is possible."""
    if not predicted.any():
        return math.hypot(*np.multiply(truth.shape, spacing))
    found, real = (torch.from_numpy(mask)[None, None] for mask in (predicted, truth))
    # MONAI calls one of its own deprecated arguments.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        distance = compute_hausdorff_distance(
            found, real, include_background=True, percentile=95, spacing=[*map(float, spacing)]
        )
    return distance.item()


def score_case(
    predicted: np.ndarray,
    truth: np.ndarray,
    spacing: Sequence[float],
    structures: Mapping[str, Sequence[int]],
    key_labels: Collection[int] = (),
) -> dict[str, Any]:
    """Scores per structure and their means. A structure that the truth lacks has no scores.

    A structure is `missed` if only the truth has it, and `invented` if only the prediction does.
    """
    dices: dict[str, float] = {}
    distances: dict[str, float] = {}
    missed, invented = [], []
    for name, values in structures.items():
        found, real = np.isin(predicted, values), np.isin(truth, values)
        if real.any():
            dices[name], distances[name] = dice(found, real), hd95(found, real, spacing)
            missed += [name] * (not found.any())
        elif found.any():
            invented.append(name)

    record: dict[str, Any] = {"dice": _mean(dices.values()), "hd95": _mean(distances.values())}
    if key_labels:
        key_names = [name for name in dices if structures[name][0] in key_labels]
        record["key_dice"] = _mean([dices[name] for name in key_names])
    for metric, scores in (("dice", dices), ("hd95", distances)):
        record |= {f"{metric}/{name}": scores.get(name) for name in structures}
    for kind, names in (("missed", missed), ("invented", invented)):
        record |= {kind: len(names), f"{kind}_structures": names}
    return record


def _mean(values: Collection[float]) -> float | None:
    return statistics.fmean(values) if values else None

"""Scoring whole scans at their own resolution, by Dice and the Hausdorff distance."""

import math
import statistics
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from monai.metrics import compute_hausdorff_distance
from torch import nn

from recipes.volumes.config import Config
from recipes.volumes.data.scans import Scan
from recipes.volumes.data.splits import Cases
from recipes.volumes.inference import Segmenter
from recipes.volumes.visualization import prediction_image, pruning_image
from toolkit import Evaluation, Run, evaluating


def evaluate(model: nn.Module, cases: Cases, run: Run[Config], split: str) -> Evaluation:
    """Score each scan at its original resolution, and log images of the first under `split`."""
    config, records = run.config, {}
    with evaluating(model) as network:
        segmenter = Segmenter(network, config, replace(run.performance, compiles=False))
        structures = segmenter.targets.structures
        for (index,), (case,) in run.evaluation_batches(cases, collate=list):
            scan, truth = case.pair.open_scan(), Scan.open(case.pair.label).labels()
            predicted = segmenter.labels(segmenter.planes(scan, case.volume))
            scores = score_case(predicted, truth, scan.spacing, structures, config.key_labels)
            records[index] = {"name": case.pair.name, **scores}
            if index == 0:
                image = prediction_image(scan, truth, predicted, config)
                run.log_image(f"{split}/prediction", image)
                if config.model.is_sparse:
                    run.log_image(f"{split}/policy", pruning_image(network, case.volume, config))
    return Evaluation.gather(records)


def dice(predicted: np.ndarray, truth: np.ndarray) -> float:
    overlap = np.count_nonzero(predicted & truth)
    return 2 * overlap / (np.count_nonzero(predicted) + np.count_nonzero(truth))


def hd95(predicted: np.ndarray, truth: np.ndarray, spacing: Sequence[float]) -> float:
    """Return the 95th-percentile Hausdorff distance in millimetres.

    A missed structure scores the scan's diagonal, which is the worst that is possible.
    """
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
    """Score each structure, and add the means. A structure that the truth lacks has no scores.

    A structure is `missed` if only the truth has it, and `invented` if only the prediction does.
    """
    dices, distances, missed, invented = {}, {}, [], []
    for name, values in structures.items():
        found, real = np.isin(predicted, values), np.isin(truth, values)
        if real.any():
            dices[name], distances[name] = dice(found, real), hd95(found, real, spacing)
            if not found.any():
                missed.append(name)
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

"""Success, precision and average overlap, under the rules of each benchmark."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from recipes.tracking import boxes
from recipes.tracking.config import Protocol
from recipes.tracking.data.clips import Track


@dataclass
class Scores:
    """The metrics of one clip, or of several combined."""

    curves: dict[str, np.ndarray]
    """For each of `thresholds`, the share of frames that meet it."""
    mean_iou: float
    overlaps: np.ndarray
    """The IoUs that GOT-10k averages: clamped to the frame, of visible frames after the first."""


def thresholds(protocol: Protocol) -> dict[str, np.ndarray]:
    """Return the x axis of each curve."""
    count = 21 if protocol == "trackingnet" else 51
    return {
        "success": np.linspace(0, 1, 21),
        "precision": np.linspace(0, 50, count),
        "normalised_precision": np.linspace(0, 0.5, count),
    }


def centre_errors(predicted: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances between box centres, in pixels and in true widths and heights."""
    offset = boxes.centre(predicted) - boxes.centre(truth)
    return np.hypot(*offset.T), np.hypot(*(offset / np.maximum(truth[:, 2:], 1)).T)


def score(predicted: np.ndarray, track: Track, protocol: Protocol) -> Scores | None:
    """Score a clip from its first usable frame on. Return None if no later frame is annotated."""
    if len(track.usable) < 2:
        return None
    start = track.usable[0]
    truth, absent = track.boxes[start:], track.absent[start:]
    predicted = np.vstack([truth[:1], predicted[start + 1 :]])
    known = ~np.isnan(truth).any(axis=1)
    visible = known & ~absent & (np.arange(len(truth)) > 0)
    overlaps = boxes.iou(*(boxes.slid_inside(box, track.size) for box in (predicted, truth)))
    if protocol == "trackingnet":
        predicted, truth = predicted.round(), truth.round()
    ious, errors = boxes.iou(predicted, truth), np.array(centre_errors(predicted, truth))
    mean_iou = float(ious[visible & (truth[:, 2:] > 0).all(axis=1)].mean())

    counted = known
    if protocol == "got10k":
        ious, counted = overlaps, visible
    elif protocol == "lasot":
        is_degenerate = ~(truth > 0).all(axis=1)
        ious[is_degenerate], errors[:, is_degenerate] = 0, 0
        ious[absent], errors[:, absent] = 0, np.inf
        counted = np.ones_like(known)
    levels = thresholds(protocol)
    beats = np.greater_equal if protocol == "trackingnet" else np.greater
    hits = {
        "success": beats(ious[:, None], levels["success"]),
        "precision": errors[0, :, None] <= levels["precision"],
        "normalised_precision": errors[1, :, None] <= levels["normalised_precision"],
    }
    curves = {name: hit[counted].mean(axis=0) for name, hit in hits.items()}
    return Scores(curves, mean_iou, overlaps[visible])


def combine(scores: Sequence[Scores], protocol: Protocol) -> Scores:
    """Average over clips. They count equally, except that GOT-10k pools their frames."""
    weights = np.array([len(clip.overlaps) if protocol == "got10k" else 1 for clip in scores])
    curves = {}
    for name in scores[0].curves:
        per_clip = np.array([clip.curves[name] for clip in scores])
        # LaSOT leaves out the sequences whose curve is all zeros.
        kept = per_clip.any(axis=1) if protocol == "lasot" and per_clip.any() else slice(None)
        curves[name] = np.average(per_clip[kept], axis=0, weights=weights[kept])
    mean_iou = float(np.mean([clip.mean_iou for clip in scores]))
    return Scores(curves, mean_iou, np.concatenate([clip.overlaps for clip in scores]))


def summarise(scores: Scores, protocol: Protocol) -> dict[str, float]:
    """Reduce the curves to the numbers that the benchmark reports."""
    success, precision, normalised = scores.curves.values()
    if protocol == "trackingnet":
        headline = [np.trapezoid(curve) / (len(curve) - 1) for curve in scores.curves.values()]
    else:
        # Entry 20 is at 20 pixels, and at 0.2 of the target's size.
        at_size = normalised[20] if protocol == "lasot" else normalised.mean()
        headline = [success.mean(), precision[20], at_size]
    names = ("success_auc", "precision", "normalised_precision")
    return dict(zip(names, map(float, headline), strict=True)) | {
        "mean_iou": scores.mean_iou,
        "ao": float(scores.overlaps.mean()),
        "sr50": float((scores.overlaps > 0.5).mean()),
        "sr75": float((scores.overlaps > 0.75).mean()),
    }

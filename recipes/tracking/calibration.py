"""Calibrating a network's confidence on held-out clips, so that `lost` means lost."""

from contextlib import suppress
from dataclasses import replace
from itertools import islice

import numpy as np
from scipy.special import logit
from torch import nn

from recipes.tracking import boxes
from recipes.tracking.config import TrackerConfig
from recipes.tracking.data.clips import Clip
from recipes.tracking.data.sources import ValidationClips
from recipes.tracking.inference import Tracker
from toolkit import SkipSample, distributed, evaluating
from toolkit.performance import Performance

_MAX_CLIPS, _FRAMES, _HIDDEN_FRAMES = 24, 30, 3
_WELL_TRACKED_IOU = 0.5
# The shares of well-tracked frames that may be flagged, and of hidden ones that may be missed.
_FALSE_ALARMS, _MISSES = 0.03, 0.1


def calibrate(
    model: nn.Module, clips: ValidationClips, config: TrackerConfig, performance: Performance
) -> TrackerConfig:
    """Return `config` with the `score_offset` that parts tracked targets from hidden ones.

    It lies midway between the two. Where they overlap, few false alarms come first. Every process
    must call this.
    """
    rows: list[tuple[float, float]] = []
    with evaluating(model) as network:
        raw = replace(config, score_offset=0, lost_below=0, redetect=False)
        tracker = Tracker(network, raw, performance)
        chosen = np.unique(np.linspace(0, len(clips) - 1, _MAX_CLIPS).astype(int))
        for index in chosen[distributed.rank() :: distributed.world_size()].tolist():
            with suppress(SkipSample):
                rows += _track_then_hide(tracker, clips[index])
    confidences, ious = np.concatenate(
        [np.reshape(part, (-1, 2)) for part in distributed.all_gather(rows)]
    ).T
    logits = logit(confidences.clip(1e-12, 1 - 1e-12))
    tracked, missed = logits[ious > _WELL_TRACKED_IOU], logits[ious == 0]
    if not (len(tracked) and len(missed)):
        return config
    low, high = np.quantile(tracked, _FALSE_ALARMS), np.quantile(missed, 1 - _MISSES)
    return replace(config, score_offset=round(float(min(low, (low + high) / 2)), 2))


def _track_then_hide(tracker: Tracker, clip: Clip) -> list[tuple[float, float]]:
    """Return each frame's confidence and IoU, in a clip whose last frames hide the target."""
    truth, usable = clip.track.boxes, clip.track.usable
    end = min(usable[0] + _FRAMES, usable[-1] + 1)
    rows = []
    for number, frame in islice(enumerate(clip.frames()), usable[0], end):
        if number == usable[0]:
            tracker.init(frame, truth[number])
        elif number in usable and number >= end - _HIDDEN_FRAMES:
            rows.append((tracker.update(_covered(frame, truth[number])).confidence, 0.0))
        else:
            sighting = tracker.update(frame)
            iou = boxes.iou(np.array(sighting.box), truth[number]) if number in usable else np.nan
            rows.append((sighting.confidence, float(iou)))
    return rows


def _covered(frame: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return the frame with the box covered by a far part of it."""
    height, width, _ = frame.shape
    area = boxes.visible_part(boxes.with_context(box, 0.1), (width, height))
    x, y, across, down = area.round().astype(int)
    covered, place = frame.copy(), np.s_[y : y + down, x : x + across]
    covered[place] = np.roll(frame, (height // 2, width // 2), (0, 1))[place]
    return covered

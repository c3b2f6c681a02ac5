"""One-pass evaluation: tracking whole clips, and reporting scores, plots and submissions."""

import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
from torch import nn

from recipes.tracking import metrics, visualization
from recipes.tracking.config import Config, Protocol, TrackerConfig
from recipes.tracking.data.annotations import box_line
from recipes.tracking.data.clips import Clip
from recipes.tracking.data.sources import ValidationClips
from recipes.tracking.inference import Tracker
from toolkit import Evaluation, Run, SkipSample, distributed, evaluating, files, logger, require
from toolkit.checkpoint import read_results
from toolkit.data import contact_sheet

_ILLUSTRATED_CLIPS, _THUMBNAILS_PER_CLIP = 12, 6


@dataclass
class ClipResult:
    """The tracker's boxes on one clip, and their scores if the clip is annotated."""

    name: str
    boxes: np.ndarray
    """The predicted boxes, `[frames, 4]`. They are zero before the target's first usable frame."""
    seconds: np.ndarray
    """The tracker's time on each frame, without decoding it."""
    scores: metrics.Scores | None
    thumbnails: list[np.ndarray]


def evaluate(
    model: nn.Module, clips: ValidationClips, settings: TrackerConfig, run: Run[Config]
) -> list[ClipResult]:
    """Track the clips, shared out among the processes. Every process gets all results, in order."""
    results = {}
    with evaluating(model) as network:
        tracker = Tracker(network, settings, run.performance)
        for index in range(distributed.rank(), len(clips), distributed.world_size()):
            illustrate = index < _ILLUSTRATED_CLIPS
            try:
                results[index] = track_clip(tracker, clips[index], run.config.protocol, illustrate)
            except SkipSample as reason:
                logger.warning(f"{reason}; skipping its clip", extra={"all_processes": True})
    results = {index: part[index] for part in distributed.all_gather(results) for index in part}
    require(results, "none of the validation clips could be read")
    return [results[index] for index in sorted(results)]


def track_clip(tracker: Tracker, clip: Clip, protocol: Protocol, illustrate: bool) -> ClipResult:
    """Track from the clip's first usable box to its end, without resets."""
    track, start = clip.track, clip.track.usable[0]
    count, number = len(track.boxes), -1
    predicted, seconds, thumbnails = np.zeros((count, 4)), np.zeros(count), []
    shown = np.linspace(start, count - 1, _THUMBNAILS_PER_CLIP * illustrate).astype(int)
    for number, frame in itertools.islice(enumerate(clip.frames()), start, None):
        truth, began = track.boxes[number], time.perf_counter()
        sighting = tracker.init(frame, truth) if number == start else tracker.update(frame)
        predicted[number], seconds[number] = sighting.box, time.perf_counter() - began
        if number in shown:
            thumbnails.append(visualization.thumbnail(frame, sighting, truth))
    if number < count - 1:
        raise SkipSample(f"{track.name} ends after {number + 1} of its {count} frames")
    scores = metrics.score(predicted, track, protocol)
    return ClipResult(track.name, predicted, seconds, scores, thumbnails)


def summarise(results: Sequence[ClipResult], protocol: Protocol, timed: bool = False) -> Evaluation:
    """Return the metrics of each clip and of all clips together.

    `timed` adds `fps`. Validation leaves it out, so that two equal runs log the same values.
    """

    def values(group: Sequence[ClipResult]) -> dict[str, float]:
        scores = [clip.scores for clip in group if clip.scores]
        means = metrics.summarise(metrics.combine(scores, protocol), protocol) if scores else {}
        seconds = np.concatenate([clip.seconds for clip in group])
        return means | ({"fps": float(np.mean(1 / seconds[seconds > 0]))} if timed else {})

    tasks = [
        {"name": clip.name, "frames": len(clip.boxes), "protocol": protocol, **values([clip])}
        for clip in results
    ]
    return Evaluation(tasks, {**values(results), "num_tasks_evaled": len(tasks)})


def log_tracks(run: Run, name: str, results: Sequence[ClipResult]) -> None:
    """Log one image with a row of thumbnails for each illustrated clip."""
    if shown := [clip for clip in results if clip.thumbnails]:
        rows, captions = [clip.thumbnails for clip in shown], [clip.name for clip in shown]
        run.log_image(name, contact_sheet(rows, captions=captions))


def log_next_steps(run: Run[Config]) -> None:
    """Say that the demo's model is no tracker for real videos, and name one that is."""
    config = run.config
    if config.mode == "train" and not (config.data or config.extra_data or config.init):
        logger.info(
            "\nThis model knows only its synthetic clips. To track a real video, use fear-xs:\n"
            "  steadyloop track fear-xs video.mp4 --box X,Y,W,H -o tracked/"
        )


def write_test_files(run: Run, results: Sequence[ClipResult]) -> None:
    """Write a test's plots and submissions.

    Call it before `run.record_test`, since the files are numbered like the entry in `results.json`.
    """
    if not run.accelerator.is_main_process:
        return
    test = f"test-{len(read_results(run.folder)) + 1}"
    log_tracks(run, f"{test}/tracks", results)
    if scores := [clip.scores for clip in results if clip.scores]:
        run.log_image(f"{test}/curves", visualization.plot_curves(scores, run.config.protocol))
    folder = run.folder / "submissions" / test
    write_submissions(folder, results)
    logger.info(f"plots are in {run.folder / 'samples'}, and result zips in {folder}")


def write_submissions(folder: Path, results: Sequence[ClipResult]) -> None:
    """Write the zips that the GOT-10k and TrackingNet evaluation servers take."""
    names = [clip.name.rpartition("/")[2] for clip in results]
    if len(set(names)) < len(names):
        names = [f"{number}-{name}" for number, name in enumerate(names)]
    with _new_zip(folder / "got10k.zip") as got10k, _new_zip(folder / "trackingnet.zip") as net:
        for name, clip in zip(names, results, strict=True):
            lines = "".join(map(box_line, clip.boxes))
            net.writestr(f"{name}.txt", lines)
            got10k.writestr(f"{name}/{name}_001.txt", lines)
            got10k.writestr(f"{name}/{name}_time.txt", "".join(f"{t:.8f}\n" for t in clip.seconds))


@contextmanager
def _new_zip(path: Path) -> Iterator[ZipFile]:
    with files.atomic(path) as partial, ZipFile(partial, "w", ZIP_DEFLATED) as archive:
        yield archive

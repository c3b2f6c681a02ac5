"""How well a tracker says that its target is gone, and finds it again, on generated clips.

python -m benchmarks.tracker_redetection MODEL [--data PHOTOS]

The clips come from the photos that training holds out. `--calibrate` prints the
`score_offset` that training would store, for a published model.
"""

import argparse
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

import numpy as np
import yaml

from recipes.tracking import Tracker, boxes
from recipes.tracking.calibration import calibrate
from recipes.tracking.data.scenes import FRAME_SIZE, PhotoClips
from recipes.tracking.data.sources import ValidationClips
from recipes.tracking.loading import load_network
from toolkit.checkpoint import find_model
from toolkit.data import built_in_photos, open_photos, rng_for
from toolkit.performance import Performance

GONE, LENGTH = range(8, 14), 24
PAN = 90
"""The camera looks this many pixels to one side before an exit, and to the other after it."""
Clip = tuple[list[np.ndarray], np.ndarray]


def clips(photos: PhotoClips, pan: int, seed: int) -> Iterator[Clip]:
    """Yield the frames and boxes of scenes whose target is not drawn in the frames `GONE`."""
    views = np.array([[pan if n < GONE.stop else -pan, 0, *FRAME_SIZE] for n in range(LENGTH)])
    for index in count():
        scene = photos.clip(index % len(photos), rng_for(seed, "redetection", index))
        truth = boxes.to_crop(scene.track.boxes[:LENGTH], views, FRAME_SIZE)
        if scene.target and boxes.is_usable(truth, FRAME_SIZE).all():
            scenes = [scene.without_target() if n in GONE else scene for n in range(LENGTH)]
            yield [scenes[n].crop(n, views[n], FRAME_SIZE) for n in range(LENGTH)], truth


def follow(tracker: Tracker, chosen: list[Clip]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each clip's and frame's confidence, `lost` flag, and whether its box misses."""
    rows = []
    for frames, truth in chosen:
        sightings = [tracker.init(frames[0], truth[0]), *map(tracker.update, frames[1:])]
        overlaps = boxes.iou(np.array([sighting.box for sighting in sightings]), truth)
        rows.append(
            [(s.confidence, s.lost, iou) for s, iou in zip(sightings, overlaps, strict=True)]
        )
    confidence, lost, overlap = np.moveaxis(rows, -1, 0)
    overlap[:, GONE] = 0
    return confidence, lost > 0, overlap <= 0.2


def precision_and_recall(lost: np.ndarray, missed: np.ndarray) -> str:
    precision, recall = missed[lost].mean(), lost[missed].mean()
    f1 = 2 * precision * recall / (precision + recall)
    return f"precision {precision:.2f}, recall {recall:.2f}, F1 {f1:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--data", help="the photos that it trained on (default: the built-in ones)")
    parser.add_argument("--clips", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--calibrate", action="store_true")
    parser.add_argument("--settings", type=yaml.safe_load, default={}, help="of `Tracker.load`")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        photos = open_photos(arguments.data, Path(cache)) if arguments.data else built_in_photos()
        _, held_out = PhotoClips(photos).hold_out()
        cases = {
            name: list(islice(clips(held_out, pan, arguments.seed), arguments.clips))
            for name, pan in (("hidden", 0), ("returns elsewhere", PAN))
        }
    if arguments.calibrate:
        network, config = load_network(find_model(arguments.model))
        settings = replace(config.tracker, **arguments.settings)
        validation = ValidationClips([held_out], arguments.clips)
        print(calibrate(network, validation, settings, Performance.for_use("cpu")).score_offset)
        return
    for name, chosen in cases.items():
        for redetect in (False, True):
            tracker = Tracker.load(arguments.model, redetect=redetect, **arguments.settings)
            _, lost, missed = follow(tracker, chosen)
            found = (~missed & ~lost)[:, GONE.stop :].any(axis=1)
            print(
                f"{name}, redetect {redetect}: {precision_and_recall(lost, missed)}; "
                f"found within ten frames in {found.sum()} of {len(found)}",
                flush=True,
            )


if __name__ == "__main__":
    main()

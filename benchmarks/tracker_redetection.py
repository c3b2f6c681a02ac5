"""How well a tracker says that its target is gone, and finds it again, on generated clips.

python -m benchmarks.tracker_redetection MODEL    # from the built-in photos that training holds out
"""

import argparse
from collections.abc import Iterator
from itertools import count, islice

import numpy as np

from recipes.tracking import Tracker
from recipes.tracking.data.photo_clips import PhotoClips
from recipes.tracking.data.scenes import FRAME_SIZE, Scene
from recipes.tracking.geometry import boxes
from toolkit.data import built_in_photos, rng_for

GONE, LENGTH = range(8, 14), 24
PAN = 90
"""The camera looks this many pixels to one side before an exit, and to the other after it."""


def clips(pan: int, seed: int) -> Iterator[tuple[list[np.ndarray], np.ndarray]]:
    """Frames and boxes of scenes whose target is not drawn in the frames `GONE`."""
    _, photos = PhotoClips(built_in_photos()).hold_out()
    views = np.array([[pan if n < GONE.stop else -pan, 0, *FRAME_SIZE] for n in range(LENGTH)])
    for index in count():
        scene = photos.clip(index % len(photos), rng_for(seed, "redetection", index))
        backdrop, *sprites = scene.layers
        others = [s for s in sprites if not np.array_equal(s.boxes(), scene.track.boxes)]
        truth = boxes.to_crop(scene.track.boxes[:LENGTH], views, FRAME_SIZE)
        # A target that is part of the backdrop cannot be taken out.
        if len(others) < len(sprites) and boxes.is_usable(truth, FRAME_SIZE).all():
            empty = Scene(scene.track, [backdrop, *others])
            scenes = [empty if n in GONE else scene for n in range(LENGTH)]
            yield [scenes[n].crop(n, views[n], FRAME_SIZE) for n in range(LENGTH)], truth


def report(tracker: Tracker, chosen: list[tuple[list[np.ndarray], np.ndarray]]) -> str:
    flagged, on_target = [], []
    for frames, truth in chosen:
        sightings = [tracker.init(frames[0], truth[0]), *map(tracker.update, frames[1:])]
        flagged.append([sighting.lost for sighting in sightings])
        on_target.append(boxes.iou(np.array([sighting.box for sighting in sightings]), truth) > 0.2)
    lost, missed = np.array(flagged), ~np.array(on_target)
    missed[:, GONE] = True
    found = (~missed & ~lost)[:, -1]
    return (
        f"`lost` precision {missed[lost].mean():.2f}, recall {lost[missed].mean():.2f}; "
        f"held ten frames after its return in {found.sum()} of {len(found)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--clips", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lost_below", type=float, default=0.5)
    parser.add_argument("--found_above", type=float, default=0.8)
    arguments = parser.parse_args()
    thresholds = {"lost_below": arguments.lost_below, "found_above": arguments.found_above}
    for name, pan in (("hidden", 0), ("returns elsewhere", PAN)):
        chosen = list(islice(clips(pan, arguments.seed), arguments.clips))
        for redetect in (False, True):
            tracker = Tracker.load(arguments.model, redetect=redetect, **thresholds)
            print(f"{name}, redetect {redetect}: {report(tracker, chosen)}")


if __name__ == "__main__":
    main()

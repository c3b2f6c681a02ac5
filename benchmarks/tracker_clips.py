"""A tracker's success on annotated clips, and how well `lost` tells its failures there.

python -m benchmarks.tracker_clips MODEL CLIPS... [--settings "{redetect: false}"]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import yaml

from recipes.tracking import Tracker, boxes, metrics
from recipes.tracking.data.sources import ValidationClips, open_collections


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("clips", nargs="+")
    parser.add_argument("--settings", type=yaml.safe_load, default={}, help="of `Tracker.load`")
    arguments = parser.parse_args()
    tracker, successes, frames = Tracker.load(arguments.model, **arguments.settings), [], []
    with tempfile.TemporaryDirectory() as cache:
        found = [dict(open_collections(path, ["train"], Path(cache))) for path in arguments.clips]
        clips = ValidationClips([parts["train"] for parts in found], photo_clips=24)
        for clip in map(clips.__getitem__, range(len(clips))):
            truth, video = clip.track.boxes, clip.frames()
            sightings = [tracker.init(next(video), truth[0]), *map(tracker.update, video)]
            predicted = np.array([sighting.box for sighting in sightings])
            scores = metrics.score(predicted, clip.track, "otb")
            successes.append(metrics.summarise(scores, "otb")["success_auc"])
            frames += zip(boxes.iou(predicted, truth), (s.lost for s in sightings), strict=True)
            print(f"{clip.track.name}: {successes[-1]:.3f}", flush=True)
    ious, lost = np.transpose(frames)
    print(f"Success AUC {np.mean(successes):.3f}")
    for name, chosen in (("with no overlap", ious == 0), ("with an IoU over 0.5", ious > 0.5)):
        print(f"Flagged as lost: {lost[chosen].sum():.0f} of {chosen.sum()} frames {name}")


if __name__ == "__main__":
    main()

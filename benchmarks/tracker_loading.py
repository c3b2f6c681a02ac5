"""CPU time to make one training sample of the paper's four crops from 720p frames.

python -m benchmarks.tracker_loading VIDEO_FOLDER    # a video and its groundtruth.txt
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import cv2
from PIL import Image

from recipes.tracking.config import Config, Source
from recipes.tracking.data.frames import frames_in
from recipes.tracking.data.pairs import Pairs
from recipes.tracking.data.sources import open_collections
from toolkit import Draw, load_config
from toolkit.data.sampling import rng_for


def milliseconds_per_sample(
    folder: Path, cache: Path, count: int, cache_crops: bool = True
) -> float:
    mix = [(dict(open_collections(str(folder), ["train"], cache))["train"], Source())]
    pairs = Pairs(mix, load_config(Config, "s_tiny", pairs={"cache_crops": cache_crops}))
    began = time.process_time()
    for position in range(count):
        pairs(0, Draw(0, position, 0, rng_for(0, position)))
    return 1000 * (time.process_time() - began) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--samples", type=int, default=200)
    arguments = parser.parse_args()
    cv2.setNumThreads(0)
    with tempfile.TemporaryDirectory() as scratch:
        stills, cache = Path(scratch, "stills"), Path(scratch, "cache")
        stills.mkdir()
        shutil.copy(arguments.folder / "groundtruth.txt", stills)
        for number, frame in enumerate(frames_in(arguments.folder)):
            Image.fromarray(frame).save(stills / f"{number}.jpg", quality=90)
        cases = {
            "JPEG frames, no cache": (stills, False),
            "JPEG frames, cold cache": (stills, True),
            "JPEG frames, warm cache": (stills, True),
            "video, cold cache": (arguments.folder, True),
            "video, warm cache": (arguments.folder, True),
        }
        for name, (folder, cache_crops) in cases.items():
            cost = milliseconds_per_sample(folder, cache, arguments.samples, cache_crops)
            print(f"{name}: {cost:.1f} ms")


if __name__ == "__main__":
    main()

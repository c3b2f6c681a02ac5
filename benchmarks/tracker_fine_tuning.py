"""Fine-tune FEAR-XS on generated clips of faint worms, beside the same weights untouched.

python benchmarks/tracker_fine_tuning.py FOLDER [FLAGS]
"""

import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from toolkit.checkpoint import read_results

RECIPE = Path(__file__).resolve().parents[1] / "recipes/tracker.py"
SIDE, FRAMES, LENGTH = 320, 50, 20
CLIPS = {"train": 40, "val": 4, "test": 16}


def write_clip(folder: Path, rng: np.random.Generator) -> None:
    """Draw a thin, pale worm that crawls among darker debris, as under a microscope."""
    folder.mkdir(parents=True)
    time = np.arange(FRAMES + LENGTH)
    heading = rng.uniform(0, 7) + rng.normal(0, 0.15, len(time)).cumsum() + np.sin(time / 2)
    path = 3 * np.stack([np.cos(heading), np.sin(heading)], 1).cumsum(0)
    path = (path - path.mean(0) + SIDE / 2).round().astype(np.int32)
    slide = cv2.resize(rng.uniform(130, 190, (12, 12)), (SIDE, SIDE), interpolation=cv2.INTER_CUBIC)
    for x, y, radius, grey in rng.integers((0, 0, 3, 40), (SIDE, SIDE, 12, 120), (50, 4)).tolist():
        cv2.circle(slide, (x, y), radius, grey, -1)
    truth = []
    for number in range(FRAMES):
        body = cv2.polylines(np.zeros_like(slide), [path[number : number + LENGTH]], False, 1, 2)
        frame = cv2.GaussianBlur(slide + 30 * body, (0, 0), 1) + rng.normal(0, 6, slide.shape)
        Image.fromarray(frame.clip(0, 255).astype(np.uint8)).save(folder / f"{number + 1:03d}.jpg")
        truth.append(cv2.boundingRect(body.astype(np.uint8)))
    np.savetxt(folder / "groundtruth.txt", truth, "%d", ",")


def main(folder: Path, *flags: str) -> None:
    rng = np.random.default_rng(0)
    for split, count in CLIPS.items():
        for number in range(count):
            write_clip(folder / "worms" / split / f"{number:02d}", rng)
    command = [sys.executable, str(RECIPE), "--init", "fear-xs", "--data", "worms", *flags]
    for name, mode in (("untouched", "test"), ("tuned", "train")):
        subprocess.run([*command, "--path", name, "-m", mode], cwd=folder, check=True)
    for name in ("untouched", "tuned"):
        print(f"{name}: success AUC {read_results(folder / name)[-1]['success_auc']:.3f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])

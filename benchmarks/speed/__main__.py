"""Measure and check every speed target that this machine can: python -m benchmarks.speed"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from PIL import Image

from benchmarks.speed import Bench, overheads, peers, steps, threads, training
from toolkit.data.photos import built_in_photos
from toolkit.distributed.processes import best_device, cores_per_process
from toolkit.speed import report

ON_A_GPU = {
    "gpu_steps": steps.on_a_gpu,
    "gpu_segmenter": steps.segmenter_on_a_gpu,
    "gpu_from_files": training.from_files,
    "gpu_curves": training.curves,
}
ON_ANY = {
    "cpu_inference": steps.cpu_inference,
    "cpu_training": steps.cpu_training,
    "samples": overheads.samples,
    "tracker_samples": overheads.tracker_samples,
    "threads": threads.threads,
    "big_lama": peers.big_lama,
    "tracker": peers.tracker,
    "ppo": peers.ppo,
    "toolkit": overheads.toolkit_cost,
    "checkpoint": overheads.checkpoint_pause,
    "scaling": overheads.scaling,
}


def stand_in_photos(folder: Path) -> str:
    """The built-in photos, as JPEG files of the size of BSDS500's."""
    folder.mkdir()
    photos = built_in_photos()
    for number in range(150):
        rgb = photos[number % len(photos)].rgb()[number // len(photos) :]
        Image.fromarray(rgb).resize((481, 321)).save(folder / f"{number}.jpg", quality=90)
    return str(folder)


def main() -> None:
    groups = ON_A_GPU | ON_ANY
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(groups))
    parser.add_argument("--photos", help="a folder of JPEG files; by default the built-in photos")
    parser.add_argument("--rehearse", action="store_true", help="try the GPU rows at toy sizes")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - groups.keys():
        parser.error(f"there is no group {min(unknown)}")
    can_run = groups if torch.cuda.is_available() or arguments.rehearse else ON_ANY

    hardware = report.hardware(best_device())["name"]
    print(f"{hardware}, {cores_per_process()} cores, torch {torch.__version__}\n")
    print("| Work | Measured | Target | |\n|---|---|---|---|")
    missed = 0
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as name:
        scratch = Path(name).absolute()
        photos = arguments.photos or stand_in_photos(scratch / "photos")
        for group in arguments.groups or groups:
            if group not in can_run:
                print(f"| {group} | not measured: it needs a GPU | | |")
                continue
            for row in groups[group](Bench(scratch / group, photos, arguments.rehearse)):
                is_toy = arguments.rehearse and group in ON_A_GPU
                verdict = "toy sizes" if is_toy else "met" if row.is_met else "MISSED"
                print(f"| {row.work} | {row.measured} | {row.target} | {verdict} |", flush=True)
                missed += verdict == "MISSED"
    sys.exit(f"{missed} targets were missed" if missed else 0)


if __name__ == "__main__":
    main()

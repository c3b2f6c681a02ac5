"""Success AUC on each clip, with and without adaptation and the dynamic update.

python -m benchmarks.tracker_quality MODEL CLIPS
"""

import argparse
import time

import cv2
import torch
from tabulate import tabulate

from recipes.tracking import Tracker, evaluation
from recipes.tracking.config import Config
from recipes.tracking.data.sources import open_data
from toolkit import load_config
from toolkit.metrics import format_values

VARIANTS = {
    "both": {},
    "no adaptation": {"adaptation": 0},
    "no update": {"dynamic_update": False},
    "neither": {"adaptation": 0, "dynamic_update": False},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("clips")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    clips = open_data(load_config(Config, mode="test", val_data=arguments.clips)).validation
    columns = {}
    for name, changes in VARIANTS.items():
        tracker, began = Tracker.load(arguments.model, **changes), time.process_time()
        attempts = [evaluation.follow(tracker, clips[index], "otb") for index in range(len(clips))]
        rate = sum(len(one.boxes) for one in attempts) / (time.process_time() - began)
        result = evaluation.summarise(attempts, "otb")
        print(f"{name}: {format_values(result.means)}, {rate:.1f} frames per CPU second")
        columns[name] = [one["success_auc"] for one in (*result.tasks, result.means)]
    names = [*(one.name for one in attempts), "mean"]
    print(tabulate({"clip": names, **columns}, "keys", "github", floatfmt=".3f"))


if __name__ == "__main__":
    main()

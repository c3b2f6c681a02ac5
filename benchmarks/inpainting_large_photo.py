"""Time `steadyloop inpaint` on a 24-megapixel photo, and report its peak memory.

python benchmarks/inpainting_large_photo.py lama|zits|MODEL

`lama` and `zits` stand for the papers' networks with random weights.
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from recipes.inpainting.config import FtrConfig
from recipes.inpainting.model import InpaintingModel
from toolkit import load_config
from toolkit.checkpoint.export import export_folder
from toolkit.data.photos import built_in_photos


def main(model: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        photo, mask, out = (f"{scratch}/{name}" for name in ("photo.jpg", "mask.png", "out.png"))
        Image.fromarray(built_in_photos()[0].rgb()).resize((6000, 4000)).save(photo, quality=95)
        hole = np.zeros((4000, 6000), np.uint8)
        cv2.ellipse(hole, (2000, 2200), (450, 900), 0, 0, 360, (255,), -1)  # A person.
        cv2.line(hole, (4000, 500), (5500, 900), (255,), 12)  # A wire.
        cv2.circle(hole, (5000, 3000), 30, (255,), -1)  # A speck.
        Image.fromarray(hole).save(mask)
        if model in ("lama", "zits"):
            config = load_config(FtrConfig, model)
            model = f"{scratch}/model"
            export_folder(Path(model), config, InpaintingModel.build(config).networks(), "")

        start = time.perf_counter()
        command = [sys.executable, "-m", "recipes.cli", "inpaint", model, photo, mask, "-o", out]
        subprocess.run(command, check=True)
        seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        print(f"{seconds:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} CPU s, peak {peak:.2f} GB")


if __name__ == "__main__":
    main(*sys.argv[1:])

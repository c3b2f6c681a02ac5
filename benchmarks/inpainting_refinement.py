"""What `steadyloop inpaint --refine` costs, and what it gains.

python benchmarks/inpainting_refinement.py cost [STEPS]
python benchmarks/inpainting_refinement.py effect runs/ftr/demo

`cost` refines 1.8 megapixels with big-lama's network and random weights, for STEPS steps a scale.
`effect` scores the demo's model on its test tiles, and draws them in refinement.png.
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio
from torch.optim.optimizer import register_optimizer_step_post_hook

from recipes.inpainting import Inpainter, refinement
from recipes.inpainting.config import FtrConfig
from recipes.inpainting.data.masks import generate_hole
from recipes.inpainting.data.tiles import brick_wall, split_into_tiles
from recipes.inpainting.model import InpaintingModel
from toolkit import load_config
from toolkit.checkpoint import export_folder
from toolkit.data import built_in_photos, contact_sheet

TRAINING_SIDE, TILES = 64, 16


def cost(steps: str = str(refinement.STEPS)) -> None:
    config = load_config(FtrConfig, "lama", generator={"blocks": 18, "layout": "lama"})
    with tempfile.TemporaryDirectory() as scratch:
        export_folder(Path(scratch, "model"), config, InpaintingModel.build(config).networks(), "")
        inpainter = Inpainter(Path(scratch, "model"), device="cpu")
    rgb = cv2.resize(built_in_photos()[0].rgb(), (1548, 1162))
    hole = cv2.circle(np.zeros(rgb.shape[:2], np.uint8), (774, 581), 400, (255,), -1)

    refinement.STEPS, times = int(steps), [time.process_time()]
    register_optimizer_step_post_hook(lambda *_: times.append(time.process_time()))
    inpainter(rgb, hole, refine=True)
    usage = resource.getrusage(resource.RUSAGE_SELF)
    print("CPU seconds up to each step:", np.diff(times).round(1))
    print(f"{time.process_time() - times[0]:.0f} CPU s in all")
    print(f"peak {usage.ru_maxrss * (1 if sys.platform == 'darwin' else 1024) / 1e9:.2f} GB")


def effect(model: str) -> None:
    tiles = split_into_tiles(brick_wall(), 0)[2]
    inpainter, reducing = Inpainter(model), Inpainter(model, window=TRAINING_SIDE)
    fills = {
        "plain": inpainter,
        f"--window {TRAINING_SIDE}": reducing,
        "--refine": lambda rgb, hole: inpainter(rgb, hole, refine=True),
    }
    rows = []
    for side in (2 * TRAINING_SIDE, 4 * TRAINING_SIDE):
        rgbs = [
            cv2.resize(tiles[index].rgb(), (side, side), interpolation=cv2.INTER_CUBIC)
            for index in range(TILES)
        ]
        holes = [generate_hole("thick", side, np.random.default_rng(n)) for n in range(TILES)]
        columns = [[rgb * ~hole[..., None] for rgb, hole in zip(rgbs, holes, strict=True)]]
        for name, fill in fills.items():
            start = time.process_time()
            columns.append([np.asarray(filled) for filled in map(fill, rgbs, holes)])
            seconds = (time.process_time() - start) / TILES
            psnr = np.mean(list(map(peak_signal_noise_ratio, rgbs, columns[-1])))
            print(f"{side} pixels, {name}: PSNR {psnr:.2f}, {seconds:.2f} CPU s a tile")
        rows += list(zip(*columns, rgbs, strict=True))[:3]
    Image.fromarray(contact_sheet(rows, ["hole", *fills, "truth"])).save("refinement.png")


if __name__ == "__main__":
    (cost if sys.argv[1] == "cost" else effect)(*sys.argv[2:])

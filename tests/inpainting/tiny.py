"""Tiny settings and made-up photos, for runs that take a second."""

from pathlib import Path

import cv2
import numpy as np
import yaml
from PIL import Image

from recipes.ftr import Config
from recipes.inpainting.model import generator_inputs
from toolkit import load_config

TINY = {
    **{"steps": 4, "batch_size": 6, "threads": 1, "size": 48, "crop": 0, "val_size": 48},
    **{"save_every": 1, "validate_every": 0, "log_every": 1, "mix_start": 1, "mix_end": 3},
    "encoder_warmup": 1,
    # A blend of smooth fills looks like a fill from the first step.
    "generator": {"width": 4, "blocks": 1, "blend": True},
    "discriminator": {"width": 4},
    "transformer": {"size": 32, "width": 8, "heads": 2},
    "upsampler": {"width": 4},
    "stages": {name: {"steps": 3} for name in ("lama", "tsr", "ssu")},
}


def tiny_config(**changes):
    return load_config(Config, tiny_file(), **changes)


def tiny_file():
    Path("tiny.yml").write_text(yaml.safe_dump(TINY))
    return "tiny.yml"


def picture(seed, height=60, width=80):
    """Boxes on a gradient: it has edges and straight lines."""
    rng = np.random.default_rng(seed)
    corners = rng.integers(256, size=(2, 2, 3), dtype=np.uint8)
    rgb = cv2.resize(corners, (width, height))
    for _ in range(3):
        first, second = rng.integers((width, height), size=(2, 2)).tolist()
        cv2.rectangle(rgb, first, second, rng.integers(256, size=3).tolist(), -1)
    return rgb


def photo_folder(folder, count, first_seed=0):
    Path(folder).mkdir(parents=True)
    for seed in range(first_seed, first_seed + count):
        Image.fromarray(picture(seed)).save(Path(folder, f"{seed:03d}.png"))
    return str(folder)


def box_hole(height=60, width=80):
    hole = np.zeros((height, width), bool)
    hole[height // 4 : height // 2 + 1, width // 3 : 2 * width // 3] = True
    return hole


def encode_hole(hole):
    """Its distances `[h, w]` and direction flags `[h, w, 4]`."""
    maps = generator_inputs(Config(), "cpu", mask=hole[None])
    return maps["distance"][0, 0].numpy(), maps["direction"][0].permute(1, 2, 0).numpy()

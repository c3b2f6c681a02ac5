"""Every recipe that learns from data, small enough to train in a second."""

import importlib

from tests.inpainting import tiny
from tests.tracking import footage
from tests.volumes import scans
from toolkit import load_config

NAMES = ("ftr", "tsr", "ssu", "tracker", "segmentation")
_SHORT = {"threads": 1, "batch_size": 4, "log_every": 1, "validate_every": 0, "save_every": 0}


def settings_of(name):
    """Writes the recipe's data into the working folder."""
    if name == "tracker":
        return {**footage.TINY, "data": footage.write_clips("clips"), **_SHORT}
    if name == "segmentation":
        return {
            **scans.TINY,
            "data": scans.two_folders("scans", 3),
            "model.drop_path": 0.3,
            **_SHORT,
        }
    skipped = {stage: {"steps": 0} for stage in ("lama", "tsr", "ssu")}
    own = {
        "ftr": {**tiny.TINY, "stages": skipped, "generator.blend": False},
        "tsr": {"transformer": tiny.TINY["transformer"]},
        "ssu": {"size": 16, "upsampler": tiny.TINY["upsampler"]},
    }
    return {**own[name], "data": tiny.photo_folder("photos", 4), **_SHORT}


def train(name, settings):
    recipe = importlib.import_module(f"recipes.{name}")
    recipe.train(load_config(recipe.Config, **settings))

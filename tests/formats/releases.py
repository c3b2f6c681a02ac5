"""Writes a release's fixtures, through the public interface alone.

    python -m tests.formats.releases VERSION

Each recipe's folder is a working folder, so every path inside it is relative:

    data/                  what the run trains on, if anything
    run/                   stopped part-way through its schedule
    export/                that run's model
    input.npz, output.npz  one input, and what the model gives for it
"""

import importlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

if __name__ == "__main__":
    # As in the tests: a model in use would take bf16 from a GPU, or from a CPU with AMX.
    os.environ.update(CUDA_VISIBLE_DEVICES="", ONEDNN_MAX_CPU_ISA="AVX2", OMP_NUM_THREADS="1")

import nibabel
import numpy as np
from PIL import Image

from recipes.cli import main
from recipes.inpainting import Inpainter
from recipes.rl import Policy
from recipes.tracking import Tracker
from recipes.volumes import Segmenter
from toolkit import launch, load_config

HERE = Path(__file__).parent
_SHARED = {
    **{"path": "run", "threads": 1, "precision": "fp32", "batch_size": 2, "keep": 1},
    **{"log_every": 1, "validate_every": 1000, "schedule.warmup": 1},
}
_LEFT_OUT = shutil.ignore_patterns(".*", "samples", "tensorboard", "submissions", "launches")


def photo(seed, height=40, width=48):
    """Boxes on a gradient, so that it has edges and lines."""
    rng = np.random.default_rng(seed)
    corners = Image.fromarray(rng.integers(256, size=(2, 2, 3), dtype=np.uint8))
    rgb = np.array(corners.resize((width, height), Image.Resampling.BILINEAR))
    for top, left in rng.integers((height - 8, width - 8), size=(3, 2)):
        rgb[top : top + 16, left : left + 20] = rng.integers(256, size=3)
    return rgb


def clip(seed):
    """Frames in which a bright square moves, and its boxes."""
    boxes = np.array([[8 + 2 * n, 10 + seed + n, 14, 12] for n in range(4)])
    frames = np.repeat(photo(seed)[None] // 2, len(boxes), axis=0)
    for frame, (x, y, width, height) in zip(frames, boxes, strict=True):
        frame[y : y + height, x : x + width] = (250, 220, 40)
    return frames, boxes


def scan(seed):
    """A noisy ball with a brighter core, and its labels."""
    rng = np.random.default_rng(seed)
    offsets = np.moveaxis(np.indices((18, 16, 16)), 0, -1) - rng.uniform(6, 10, 3)
    distance = np.linalg.norm(offsets, axis=-1)
    labels = (distance < 7).astype(np.uint8) + (distance < 4)
    return (80 * labels + rng.integers(60, size=labels.shape)).astype(np.uint8), labels


def _placed(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return name


def prepare_zits():
    for seed in range(4):
        Image.fromarray(photo(seed)).save(_placed(f"data/{seed}.png"))
    mask = np.zeros((40, 48), bool)
    mask[10:26, 14:34] = True
    return {"image": photo(9), "mask": mask}


def prepare_tracker():
    for seed in range(3):
        frames, boxes = clip(seed)
        for number, frame in enumerate(frames, start=1):
            Image.fromarray(frame).save(_placed(f"data/clip-{seed}/{number}.png"))
        np.savetxt(f"data/clip-{seed}/groundtruth.txt", boxes, "%d", ",")
    frames, boxes = clip(9)
    return {"frames": frames, "box": boxes[0]}


def prepare_policy():
    return {"observations": np.random.default_rng(0).normal(size=(16, 3)).astype(np.float32)}


def prepare_segmenter():
    for seed in range(3):
        for folder, voxels in zip(("images", "labels"), scan(seed), strict=True):
            name = _placed(f"data/{folder}/case_{seed}.nii")
            nibabel.Nifti1Image(voxels, np.eye(4)).to_filename(name)
    return {"voxels": scan(9)[0]}


def inpaint(model, image, mask):
    return {"filled": np.asarray(Inpainter(model)(image, mask))}


def track(model, frames, box):
    tracker = Tracker.load(model)
    tracker.init(frames[0], box)
    sightings = [tracker.update(frame) for frame in frames[1:]]
    return {
        "boxes": np.array([sighting.box for sighting in sightings]),
        "confidences": np.array([sighting.confidence for sighting in sightings]),
    }


def act(model, observations):
    actions = {}
    for name, greedy in (("greedy_actions", True), ("sampled_actions", False)):
        policy = Policy(model, greedy=greedy)
        policy.reset(seed=0)
        actions[name] = np.array([policy.act(observation) for observation in observations])
    return actions


def segment(model, voxels):
    labels = Segmenter.load(model)(nibabel.Nifti1Image(voxels, np.eye(4)))
    return {"labels": np.asarray(labels.dataobj)}


@dataclass
class Fixture:
    module: str
    prepare: Callable
    """Writes the data into the working folder, and returns the input."""
    use: Callable
    settings: dict
    steps_per_update: int = 1


FIXTURES = {
    "zits": Fixture(
        "recipes.ftr",
        prepare_zits,
        inpaint,
        {
            **{"data": "data", "steps": 30, "schedule_steps": 50, "ema_decay": 0.9},
            **{"size": 48, "crop": 0, "val_size": 48, "schedule.lr": 1e-2},
            # The resumed steps see both true and predicted structure.
            **{"mix_start": 20, "mix_end": 40, "encoder_warmup": 1, "encoder.distances": 16},
            "generator": {"width": 2, "blocks": 1, "blend": False},
            "discriminator": {"width": 1},
            "transformer": {"size": 32, "width": 8, "heads": 2},
            "upsampler": {"width": 2},
            "stages": {"lama": {"steps": 40}, "tsr": {"steps": 5}, "ssu": {"steps": 5}},
        },
    ),
    "tracker": Fixture(
        "recipes.tracker",
        prepare_tracker,
        track,
        {
            **{"data": "data", "steps": 30, "schedule_steps": 50, "batch_size": 4},
            **{"model.backbone": "test_resnet", "model.stages": [4], "model.width": 8},
            **{"model.template_size": 32, "model.search_size": 64},
            **{"model.projector_width": 8, "model.predictor_width": 4},
        },
    ),
    # Pendulum's actions are continuous, so they show any change in the network.
    "policy": Fixture(
        "recipes.policy",
        prepare_policy,
        act,
        {
            **{"env": "Pendulum-v1", "episode_limit": 20, "steps": 48, "schedule_steps": 160},
            **{"envs": 2, "rollout_steps": 8, "batch_size": 8, "epochs": 2},
            **{"tasks": 2, "val_tasks": 2, "pictures": 0, "schedule.lr": 1e-2},
            "network": {"hidden": [8], "memory": "gru", "memory_size": 8},
            "stages": {"critic": {"steps": 32, "losses": {"value": 1}}},
        },
        steps_per_update=16,
    ),
    "segmenter": Fixture(
        "recipes.segmentation",
        prepare_segmenter,
        segment,
        {
            **{"data": "data", "steps": 30, "schedule_steps": 50},
            **{"model.window": [16, 16, 16], "model.width": 12, "model.depth": 3},
            **{"model.completion_width": 12, "model.features": 2, "model.drop_path": 0.3},
        },
    ),
}


def resume(name, steps):
    recipe = importlib.import_module(FIXTURES[name].module)
    launch(recipe.train, recipe.Config, ["--path", "run", "--steps", str(steps)])


def write(name, out):
    fixture = FIXTURES[name]
    recipe = importlib.import_module(fixture.module)
    given = fixture.prepare()
    recipe.train(load_config(recipe.Config, **_SHARED | fixture.settings))
    main(["export", "run", "-o", "export"])
    np.savez_compressed("input.npz", **given)
    np.savez_compressed("output.npz", **fixture.use("run", **given))
    shutil.copytree(".", out, ignore=_LEFT_OUT)


if __name__ == "__main__":
    (version,) = sys.argv[1:]
    for name in FIXTURES:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            os.environ["HOME"] = scratch  # For the cache.
            write(name, HERE / version / name)

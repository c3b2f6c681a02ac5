"""Real training from JPEG files: its rate, and the two paths' curves."""

import dataclasses
import itertools
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, median
from typing import Any

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.speed import Bench, Row
from benchmarks.speed.turns import Work, in_turns
from recipes.ftr import Config
from toolkit import files, load_config
from toolkit.data.images import IMAGE_SUFFIXES

_NO_STAGES = {f"stages.{name}.steps": 0 for name in ("lama", "tsr", "ssu")}
_TOY = {"config": "demo", "batch_size": 2, "steps": 10, "log_every": 2, "compile": False}
_TOY |= {"val_size": 32, "transformer.size": 32}
# Two runs of a GAN drift apart even on one path, so the curves are compared as means.
_LOSS_TOLERANCE, _PSNR_TOLERANCE = 0.1, 0.5


def _settings(bench: Bench, preset: str, steps: int) -> dict[str, Any]:
    short = {"steps": steps, "log_every": steps // 10, "save_every": 0, "validate_every": 0}
    stages = {"lama": True} if preset == "lama" else {**_NO_STAGES, "stages.tsr.epochs": None}
    real = {"config": preset, "compile": True, **stages, **short}
    return real | _TOY if bench.rehearses else real


def _train(bench: Bench, name: str, settings: dict[str, Any]) -> Path:
    places = {"path": bench.scratch / name, "data": bench.photos, "cache_dir": bench.scratch}
    flags = [f"--{key}={value}" for key, value in (settings | places).items()]
    run = subprocess.run([sys.executable, "-m", "recipes.ftr", *flags], capture_output=True)
    if run.returncode:
        sys.exit(run.stderr.decode())
    return bench.scratch / name


def from_files(bench: Bench) -> Iterator[Row]:
    # Under so many names that a worker cannot keep them decoded.
    names, links = files.list_files(Path(bench.photos), IMAGE_SUFFIXES), bench.scratch / "links"
    links.mkdir(parents=True)
    for number, name in zip(range(20_000), itertools.cycle(names), strict=False):
        (links / f"{number}.jpg").symlink_to(Path(bench.photos, name).absolute())
    bench = dataclasses.replace(bench, photos=str(links))
    for preset in ("lama", "zits"):
        settings = _settings(bench, preset, 400)
        board = EventAccumulator(str(_train(bench, preset, settings) / "tensorboard")).Reload()
        rate, wait = (
            median(event.value for event in board.Scalars(f"speed/{key}")[2:])
            for key in ("samples_per_second", "data_wait")
        )
        (alone,) = in_turns(Work("ftr", settings, trains=True))
        share = rate / load_config(Config, **settings).batch_size * alone.ms / 1000
        yield Row(
            f"Training `{preset}` from JPEG files",
            f"{rate:.0f} samples/s, {share:.0%} of the speed test's, {wait:.0%} data wait",
            "at least 90%",
            share >= 0.9,
        )


def curves(bench: Bench) -> Iterator[Row]:
    settings = _settings(bench, "lama", 1000)
    runs = [_train(bench, "plain", settings | {"plain": True}), _train(bench, "tuned", settings)]
    plain, tuned = (
        [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        for run in runs
    )
    for key in (key for key in plain[0] if key.startswith(("train/gen_", "train/dis_"))):
        gap = fmean(abs(two[key] / one[key] - 1) for one, two in zip(plain, tuned, strict=True))
        yield Row(
            f"LaMa's `{key}` over {settings['steps']:,} steps",
            f"ends at {plain[-1][key]:.4g} plain, {tuned[-1][key]:.4g} tuned; {gap:.1%} apart",
            f"within {_LOSS_TOLERANCE:.0%} on average",
            gap <= _LOSS_TOLERANCE,
        )
    one, two = (json.loads((run / "results.json").read_text())[0]["psnr"] for run in runs)
    yield Row(
        "Its held-out PSNR",
        f"{one:.2f} dB plain, {two:.2f} tuned",
        f"within {_PSNR_TOLERANCE} dB",
        abs(one - two) <= _PSNR_TOLERANCE,
    )

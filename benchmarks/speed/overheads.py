"""What surrounds a step: making samples, the loop's bookkeeping, saves and start-up."""

import itertools
import json
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import cv2
import psutil
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, RandomSampler

from benchmarks import tracker_loading
from benchmarks.speed import Bench, Row, quiet
from recipes import ftr
from recipes.inpainting.data.samples import InpaintingSamples, cached_image
from recipes.inpainting.data.splits import Data
from recipes.workloads.ftr import training
from toolkit import Draw, Run, RunConfig, files, load_config
from toolkit.data.images import IMAGE_SUFFIXES
from toolkit.data.photos import built_in_photos, open_photos
from toolkit.data.sampling import rng_for
from toolkit.performance.kernels import configure_kernels


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _medians(*works: Callable[[], float], turns: int = 5) -> list[float]:
    """In turn, after one that warms up."""
    rounds = [[work() for work in works] for _ in range(turns + 1)][1:]
    return list(map(median, zip(*rounds, strict=True)))


def samples(bench: Bench) -> Iterator[Row]:
    config = load_config(ftr.Config, "zits", data=bench.photos, cache_dir=str(bench.scratch))
    configure_kernels(config, torch.device("cpu"))
    data = Data(config)
    photos = [data.training[index] for index in range(min(len(data.training), 100))]

    def milliseconds(lines: Callable | None) -> float:
        transform = InpaintingSamples(config, data.training_holes, lines)
        cached_image.cache_clear()
        draws = [Draw(n, n, config.mix_end, rng_for(0, n)) for n in range(len(photos))]
        return 1000 * _seconds(lambda: [*map(transform, photos, draws)]) / len(photos)

    lines = data.training_lines(None, torch.device("cpu"))
    lama, zits = _medians(partial(milliseconds, None), partial(milliseconds, lines))
    measured = f"{zits:.2f} ms, against LaMa's {lama:.2f}: {zits / lama:.2f}×"
    yield Row("A ZITS sample, on one core", measured, "at most 1.5×", zits <= 1.5 * lama)


def tracker_samples(bench: Bench) -> Iterator[Row]:
    clip, frames = bench.scratch / "clip", 60
    clip.mkdir(parents=True)
    scene = Image.fromarray(built_in_photos()[0].rgb()).resize((1280 + frames, 720))
    for number in range(frames):
        scene.crop((number, 0, number + 1280, 720)).save(clip / f"{number}.jpg", quality=90)
    boxes = (f"{600 - number},280,120,160\n" for number in range(frames))
    (clip / "groundtruth.txt").write_text("".join(boxes))
    cv2.setNumThreads(0)
    cost = partial(tracker_loading.milliseconds_per_sample, clip, count=100)
    cold, warm = (cost(bench.scratch / "cache") for _ in range(2))
    uncached = cost(bench.scratch / "unused", cache_crops=False)
    yield Row(
        "A tracker sample from 720p JPEG frames, on one core",
        f"{warm:.1f} ms from the cache, against {uncached:.1f} without: {warm / uncached:.2f}×; "
        f"{cold:.1f} while it fills",
        "at most 8 ms",
        warm <= 8,
    )


def _cost_per_step(path: Path, batch_size: int, steps: int) -> float:
    """Milliseconds more than a bare loop. Their turns are short, as the machine's speed drifts."""
    points, turn = list(torch.rand(1000, 1)), 50
    length = steps + turn + 1
    config = RunConfig(path=str(path), steps=length, batch_size=batch_size, threads=1, workers=0)
    with quiet(), Run(config) as run:
        model = nn.Linear(1, 1)
        model, optimizer = run.prepare(model, torch.optim.AdamW(model.parameters()))
        clock = run.resume(model=model, optimizer=optimizer)
        sampler = RandomSampler(points, num_samples=length * batch_size)
        bare = iter(run.accelerator.prepare(DataLoader(points, batch_size, sampler=sampler)))
        ours = run.batches(points)

        def seconds(batches: Iterator[torch.Tensor]) -> float:
            start = time.perf_counter()
            for batch in itertools.islice(batches, turn):
                loss = model(batch).square().mean()
                run.accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
                if batches is ours:
                    clock.tick()
                    run.log({"loss": loss})
                    run.save_if_due()
            return time.perf_counter() - start

        _, *extra = (seconds(ours) - seconds(bare) for _ in range(steps // turn + 1))
        return 1000 * sum(extra) / steps


def toolkit_cost(bench: Bench) -> Iterator[Row]:
    one = _cost_per_step(bench.scratch / "one", 1, 10_000)
    each = (_cost_per_step(bench.scratch / "many", 33, 2000) - one) / 32
    yield Row(
        "The toolkit's cost per step",
        f"{one:.3f} ms at batch 1, and {each:.3f} in the loader for each further sample",
        "under 0.2 ms",
        one < 0.2,
    )


def _pauses(path: Path, mirror: str | None = None) -> tuple[float, float, int]:
    """Seconds that LaMa's save pauses training, blocking and in the background, and its bytes."""
    config = load_config(ftr.Config, "lama", path=str(path), keep=1, mirror=mirror)
    with quiet(), Run(config) as run:
        workload = training(run, batch_size=1)
        for optimizer in workload.optimizers:  # To give them state.
            for parameter in optimizer.param_groups[0]["params"]:
                parameter.grad = torch.zeros_like(parameter)
            optimizer.step()
        g_optimizer, d_optimizer = workload.optimizers
        networks = {name: workload.parts[name] for name in ("generator", "discriminator")}
        clock = run.resume(**networks, optimizer=g_optimizer, discriminator_optimizer=d_optimizer)

        def pause(wait: bool) -> float:
            clock.tick()
            seconds = _seconds(partial(run.save, wait))
            run.save()
            return seconds

        blocking, background = _medians(partial(pause, True), partial(pause, False))
        return blocking, background, sum(file.stat().st_size for file in run.checkpoint.iterdir())


def checkpoint_pause(bench: Bench) -> Iterator[Row]:
    blocking, background, size = _pauses(bench.scratch / "run")
    yield Row(
        f"Training paused by LaMa's checkpoint of {size >> 20} MiB",
        f"{background:.2f} s, against {blocking:.2f} blocking: {background / blocking:.0%}",
        "under 20%",
        background < blocking / 5,
    )
    # The saves follow each other at once, so each meets the upload of the one before.
    _, mirrored, _ = _pauses(bench.scratch / "mirrored", (bench.scratch / "mirror").as_uri())
    yield Row(
        "The further pause that `--mirror` adds, while it uploads",
        f"{mirrored - background:+.2f} s, to {mirrored:.2f}",
        f"at most the save's {background:.2f} s",
        mirrored - background <= background,
    )


def _launch(data: str, path: str, step: int) -> tuple[float, float, float]:
    """Seconds to list the files, seconds to the first batch, and MiB held. Then it saves."""
    names = partial(files.list_files, Path(data), IMAGE_SUFFIXES)
    listing = _seconds(lambda: [os.stat(f"{data}/{name}") for name in names()])  # noqa: PTH116
    start, config = time.perf_counter(), RunConfig(path=path, steps=10**9)
    photos, _ = open_photos(data, config.cache).hold_out()
    with quiet(), Run(config, data={"data": photos.fingerprint}) as run:
        run.start_at(step)
        run.resume(model=nn.Linear(1, 1))
        next(run.batches(photos, lambda photo, _: photo.rgb()))
        seconds = time.perf_counter() - start
        run.save()
    return listing, seconds, psutil.Process().memory_info().rss / 2**20


def scaling(bench: Bench) -> Iterator[Row]:
    figures = []
    for count in (20_000, 200_000):
        data = bench.scratch / f"photos-{count}"
        for folder in (data / str(number) for number in range(count // 1000)):
            folder.mkdir(parents=True)
            Image.new("RGB", (8, 8)).save(folder / "0.jpg")
            for number in range(1, 1000):
                (folder / f"{number}.jpg").hardlink_to(folder / "0.jpg")
        launches = []
        for run in [
            bench.scratch / f"run-{count}-{n}" for n in range(3) for _ in ("start", "resume")
        ]:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                launches.append(pool.submit(_launch, str(data), str(run), 10 * count).result())
            history = (json.dumps({"step": step}) + "\n" for step in range(0, 10 * count, 10))
            (run / "metrics.jsonl").write_text("".join(history))
        listings, seconds, memories = zip(*launches, strict=True)
        listing, start, resume, memory = map(min, (listings, seconds[::2], seconds[1::2], memories))
        figures.append({"listing": listing, "start-up": start, "resume": resume, "MiB": memory})
    small, large = figures
    growth = {key: large[key] / small[key] for key in small}
    yield Row(
        "From 20,000 photos at step 200,000 to ten times both",
        "; ".join(f"{key} {small[key]:.4g} to {large[key]:.4g}" for key in small),
        "nothing grows faster than listing",
        max(growth.values()) == growth["listing"],
    )

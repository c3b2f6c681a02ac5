"""Time LaMa's and ZITS's steps and TSR's sampling on a GPU, plain and tuned in turn.

python -m benchmarks.inpainting_speed lama zits tsr
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from accelerate.utils import send_to_device
from tabulate import tabulate

from recipes import ftr
from recipes.inpainting.networks.transformer import complete_sketch
from recipes.inpainting.samples import InpaintingSamples
from recipes.inpainting.training import Networks
from recipes.workloads.photos import generated_holes, no_lines, samples_of
from toolkit import Run, devices, load_config

WARM_UP, TURNS, REPEATS = 5, 3, 5


def prepare(work: str, plain: bool) -> Callable[[], object]:
    """The papers' networks, batch and losses, with random weights and the batch on the device."""
    preset = "lama" if work == "lama" else "zits"
    run = Run(
        load_config(
            ftr.Config,
            preset,
            plain=plain,
            compile=not plain,
            losses={"perceptual_network": "ade20k"},
        )
    )
    devices.configure_kernels(run.config)
    nets = Networks(run.config, pretrained=False)
    nets.prepare(run)
    nets.set_learning_rates(0, 1)
    samples = InpaintingSamples(
        run.config, generated_holes(run), None if work == "lama" else no_lines
    )
    batch = nets.complete(
        send_to_device(samples_of(samples, run.config.batch_size), run.device), run
    )
    step = partial(ftr.training_step(nets, run), batch)
    if work == "tsr" and nets.model.structure:
        inputs = (batch[key] for key in ("image", "mask", "sketch"))
        step = partial(complete_sketch, nets.model.structure.transformer, *inputs, 3)  # type: ignore
    # An Accelerator's precision is shared by the process, so each side states its own.
    autocast = torch.autocast("cuda", torch.bfloat16, enabled=not plain, cache_enabled=False)
    return autocast(step) if work == "tsr" else step


def milliseconds(step: Callable[[], object], repeats: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start) / repeats


def compare(work: str) -> dict[str, object]:
    row: dict[str, object] = {"work": work}
    steps = {}
    # Plain first: Accelerate keeps the precision that it was last given, and fp32 ignores it.
    for name in ("plain", "tuned"):
        held = torch.cuda.memory_allocated()
        steps[name] = prepare(work, plain=name == "plain")
        row[f"{name} start-up s"] = milliseconds(steps[name], 1) / 1000
        torch.cuda.reset_peak_memory_stats()  # cuDNN's tuning is over.
        milliseconds(steps[name], WARM_UP)
        row[f"{name} GiB"] = (torch.cuda.max_memory_allocated() - held) / 2**30
    turns = [
        {name: milliseconds(step, REPEATS) for name, step in steps.items()} for _ in range(TURNS)
    ]
    return row | {f"{name} ms": median(turn[name] for turn in turns) for name in steps}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="+", choices=("lama", "zits", "tsr"))
    rows = [compare(work) for work in parser.parse_args().work]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(tabulate(rows, headers="keys", floatfmt=".1f"))


if __name__ == "__main__":
    main()

"""Time any recipe's model or training step, with random weights and no data.

accelerate launch recipes/speed_test.py segmentation -c btcv --parts
accelerate launch recipes/speed_test.py ftr -c lama --train --json speed.json
accelerate launch recipes/speed_test.py segmentation --sweep model.prune_ratio=0,0.5,0.9
"""

import recipes.quick_help  # noqa: F401

import argparse
import dataclasses
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from recipes.workloads import IN_USE, RECIPES, Workload
from toolkit import (
    Run,
    RunConfig,
    UserError,
    distributed,
    evaluating,
    exit_on_user_error,
    files,
    load_config,
    logger,
    require,
    split_launch_flags,
    use_launch_flags,
)
from toolkit.config import Parser, add_launch_flags, parse_flags, parse_sweeps
from toolkit.data import check_batch_size, seed_globals
from toolkit.distributed import best_device, cores_per_process, launched_processes
from toolkit.performance import (
    MIN_STEPS_TO_COMPILE,
    GraphFailure,
    Performance,
    configure_kernels,
    fuse_attention,
)
from toolkit.speed import Speed, hardware, measure_step, plot, table, versions

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def parse_arguments(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Parse the speed test's own flags, and return the rest, which are the recipe's."""
    parser = Parser(
        description="Time a recipe's model or training step, with random weights and no data.",
        epilog="Any setting of the recipe is a flag too: --batch_size, --precision, --threads ...",
    )
    add = parser.add_argument
    add("recipe", metavar="RECIPE", choices=RECIPES, help=", ".join(RECIPES))
    add("-c", "--config", help="a preset of the recipe, or a YAML file")
    add("--train", action="store_true", help="time the update step")
    add("--parts", action="store_true", help="also time each part alone")
    add("--sweep", metavar="KEY=A,B,C", action="append", default=[], help="compare these values")
    add("--repeats", type=int, help="timed runs (default: 5 to 100, in about 2 s)")
    add("--json", metavar="FILE", type=files.user_path, help="save the results")
    add("--plot", metavar="FILE", type=files.user_path, help="where a sweep's plot goes")
    add("--overwrite", action="store_true", help="replace those files")
    add_launch_flags(parser)
    arguments, rest = parser.parse_known_args(argv)
    require(arguments.repeats is None or arguments.repeats > 0, "--repeats must be at least 1")
    if arguments.sweep and not arguments.plot:
        default = Path("runs", "speed_test", arguments.recipe)
        arguments.plot = (arguments.json or default).with_suffix(".png")
        arguments.overwrite |= not arguments.json  # The default plot is this command's own.
    require(
        not arguments.plot or arguments.plot.suffix.lower() in _PLOT_SUFFIXES,
        f"--plot must end in one of {', '.join(_PLOT_SUFFIXES)}",
    )
    return arguments, rest


def configure(kind: type[RunConfig], flags: dict[str, Any], trains: bool) -> tuple[RunConfig, int]:
    """Return the config and this process's share of the batch. Inference defaults to 1 each."""
    count = launched_processes()
    if trains:
        config = batching = load_config(kind, **flags)
    else:
        # The batch is kept out of the recipe's config, which may refuse one too small to train on.
        batching = load_config(RunConfig, batch_size=flags.pop("batch_size", count))
        config = load_config(kind, **flags)
    check_batch_size(batching.batch_size, batching.accumulate, count)
    config = dataclasses.replace(config, threads=config.threads or cores_per_process())
    return config, batching.batch_size // count


def measure(
    recipe: ModuleType, config: RunConfig, share: int, arguments: argparse.Namespace
) -> tuple[Speed, dict[str, Any]]:
    """Measure one setting, and return its figures with the conditions that they hold under."""
    with prepared(recipe, config, share, arguments.train) as (workload, performance):
        speed = measure_step(
            workload.step,
            workload.model,
            workload.samples or share,
            optimizers=workload.optimizers,
            parts=workload.parts if arguments.parts else None,
            repeats=arguments.repeats,
        )
    return speed, {
        "sample": workload.sample,
        "precision": performance.precision,
        "plain": performance.plain,
        "compiled": performance.is_compiled,
        "threads": config.threads,
    }


@contextmanager
def prepared(
    recipe: ModuleType, config: RunConfig, share: int, trains: bool
) -> Iterator[tuple[Workload, Performance]]:
    """Yield a workload that is set up as in a long run, or as users of the model get it."""
    in_use = {} if trains else getattr(recipe, "IN_USE", IN_USE)
    unset = {key: value for key, value in in_use.items() if getattr(config, key) in (None, "auto")}
    run = Run(dataclasses.replace(config, schedule_steps=MIN_STEPS_TO_COMPILE, **unset))
    # A run in the config's folder may have recorded a graph failure, which must not apply here.
    run.performance = dataclasses.replace(run.performance, graph_failure=GraphFailure())
    seed_globals(config.seed, "speed test", device=run.device)
    with ExitStack() as stack:
        configure_kernels(config, run.device)
        stack.callback(fuse_attention, True)
        workload = (recipe.training if trains else recipe.inference)(run, share)
        if not trains:
            stack.enter_context(evaluating(workload.model))
            stack.enter_context(run.performance.autocast())
        yield workload, run.performance


def speed_test(argv: Sequence[str]) -> None:
    """Measure each setting that the command line `argv` asks for, and report the results."""
    arguments, rest = parse_arguments(argv)
    recipe = importlib.import_module(f"recipes.workloads.{arguments.recipe}")
    flags = {"config": arguments.config, **parse_flags(recipe.Config, rest)}
    sweep = parse_sweeps(arguments.sweep)
    configs = [configure(recipe.Config, flags | setting, arguments.train) for setting in sweep]
    for path in filter(None, (arguments.json, arguments.plot)):
        require(not path.is_dir(), f"{path} is a folder; name a file")
        files.require_replaceable(path, arguments.overwrite)
        folder = next(parent for parent in path.parents if parent.exists())
        is_writable = folder.is_dir() and os.access(folder, os.W_OK)
        require(is_writable, f"cannot write {path}: {folder} is not a writable folder")
    use_launch_flags(*split_launch_flags(argv))

    mode, speeds, results = "training" if arguments.train else "inference", {}, []
    for setting, (config, share) in zip(sweep, configs, strict=True):
        name = " ".join(map("=".join, setting.items())) or config.config or "demo"
        try:
            speeds[name], conditions = measure(recipe, config, share, arguments)
        except torch.OutOfMemoryError:
            raise UserError(f"{name} ran out of memory; try a smaller --batch_size") from None
        summary = "{sample} per sample, {precision}, {threads} threads".format(**conditions)
        logger.info(f"{name}: {summary}")
        results.append({"setting": setting, **dataclasses.asdict(speeds[name]), **conditions})
    if distributed.rank():
        return

    device = hardware(best_device())
    title = f"{arguments.recipe} {mode} on {device['processes']} × {device['name']}"
    logger.info(f"\n{title}\n{table(speeds)}")
    if arguments.json:
        request = {"recipe": arguments.recipe, "mode": mode, "flags": flags}
        machine = {"hardware": device, "versions": versions()}
        files.write_json(arguments.json, {**request, **machine, "results": results})
        logger.info(f"wrote {arguments.json}")
    if arguments.plot:
        plot(speeds, title, arguments.plot)
        logger.info(f"wrote {arguments.plot}")


if __name__ == "__main__":
    with exit_on_user_error():
        speed_test(sys.argv[1:])

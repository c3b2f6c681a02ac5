"""Which checkpoints a launch tests, and what it records of each test."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from toolkit import files
from toolkit.checkpoint import run_folder
from toolkit.checkpoint.discovery import (
    best_or_newest,
    checkpoints_in_run,
    find_checkpoints,
    nearest_multiples,
    verified,
)
from toolkit.checkpoint.results import add_result, has_final_result
from toolkit.checkpoint.storage import MANIFEST, weights_id
from toolkit.config.run_config import RunConfig
from toolkit.console import logger
from toolkit.distributed import processes
from toolkit.errors import UserError, require
from toolkit.metrics import Evaluation, format_values


def chosen_checkpoints(config: RunConfig, every: int) -> Iterator[tuple[Path, int, bool]]:
    """Yield each checkpoint to test, its step, and whether it is tested already.

    Every process must take them all.
    """
    for folder in processes.on_main_process(lambda: _chosen(config, every)):
        manifest = files.read_json(folder / MANIFEST)
        require(
            all(other == manifest for other in processes.all_gather(manifest)),
            f"the processes see different checkpoints at {folder}",
        )
        has_result = partial(has_final_result, config.folder, folder)
        is_tested = config.mode == "train" and processes.on_main_process(has_result)
        yield folder, manifest["step"], is_tested
    if config.mode == "train":
        processes.on_main_process(lambda: run_folder.mark_finished(config.folder))


def _chosen(config: RunConfig, every: int) -> list[Path]:
    """Choose the checkpoints that a test's `resume` names, thinned by `every`, or else the best."""
    if config.resume and config.mode == "test":
        found = verified(find_checkpoints(config.resume))
        steps = {folder: files.read_json(folder / MANIFEST)["step"] for folder in found}
        require(steps, f"every checkpoint at {config.resume} is damaged")
        wanted = nearest_multiples(list(steps.values()), every or 1)
        return [folder for folder, step in steps.items() if step in wanted]
    best = checkpoints_in_run(config.folder) and best_or_newest(config.folder)
    if not best:
        raise UserError(
            f"{config.folder} has no checkpoint to test; name a run with --path, "
            "or weights with --init"
        )
    return [best]


def record_result(
    config: RunConfig, evaluation: Evaluation, tested: Path | str, step: int, data: str | None
) -> None:
    """Append a result and print it. `tested` is a checkpoint, or the name of something else."""
    require(
        len(set(processes.all_gather((step, tested)))) == 1,
        "the processes tested different checkpoints",
    )

    def write() -> None:
        held_out = f"the validation part of {config.data or 'the built-in data'}"
        result = {
            **evaluation.means,
            "training_steps": step,
            "checkpoint": str(tested),
            "weights": weights_id(tested) if isinstance(tested, Path) else None,
            "data": data or config.val_data or held_out,
            "after_training": config.mode == "train",
            "tasks": evaluation.tasks,
        }
        add_result(config.folder, result)

    processes.on_main_process(write)
    headline = {key: value for key, value in evaluation.means.items() if "/" not in key}
    logger.info(f"test of {tested}: {format_values(headline)}")

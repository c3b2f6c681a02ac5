"""Which checkpoints a launch tests, and what it records of each test."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from toolkit import files
from toolkit.checkpoint.discovery import (
    best_or_newest,
    checkpoints_in_run,
    find_checkpoints,
    nearest_multiples,
    verified,
)
from toolkit.checkpoint.results import add_result, has_final_result
from toolkit.checkpoint.storage import MANIFEST, weights_id
from toolkit.config.loading import flat_experiment
from toolkit.config.run_config import BIT_CHANGING_KEYS, HARMLESS_KEYS, RunConfig
from toolkit.console import logger
from toolkit.distributed import processes
from toolkit.errors import UserError, require
from toolkit.metrics import Evaluation, format_values


def conditions_of(config: RunConfig, data: Mapping[str, str]) -> str:
    """Hash all that a score depends on, besides the weights."""
    ignored = {*HARMLESS_KEYS, *BIT_CHANGING_KEYS, "epochs", "init"}
    settings = {key: value for key, value in flat_experiment(config).items() if key not in ignored}
    # A float's default may be written as a whole number, which is saved as a float.
    settings = json.loads(json.dumps(settings, sort_keys=True), parse_int=float)
    return files.digest([settings, sorted(data.items()), data.get("test_data", config.test_data)])


def chosen_checkpoints(
    config: RunConfig, every: int, conditions: str
) -> Iterator[tuple[Path, int, bool]]:
    """Yield each checkpoint to test, its step, and whether it is tested already.

    Every process must take them all.
    """
    for folder in processes.on_main_process(lambda: _chosen(config, every)):
        manifest = files.read_json(folder / MANIFEST)
        require(
            all(other == manifest for other in processes.all_gather(manifest)),
            f"the processes see different checkpoints at {folder}",
        )
        has_result = partial(has_final_result, config.folder, folder, conditions)
        is_tested = config.mode == "train" and processes.on_main_process(has_result)
        yield folder, manifest["step"], is_tested


def _chosen(config: RunConfig, every: int) -> list[Path]:
    """Choose the checkpoints that a test's `resume` names, thinned by `every`, or else the best."""
    if config.resume and config.mode == "test":
        found = verified(find_checkpoints(config.resume))
        steps = {folder: files.read_json(folder / MANIFEST)["step"] for folder in found}
        require(steps, f"every checkpoint at {config.resume} is damaged")
        wanted = set(nearest_multiples(list(steps.values()), every or 1))
        return [folder for folder, step in steps.items() if step in wanted]
    best = checkpoints_in_run(config.folder) and best_or_newest(config.folder)
    if not best:
        raise UserError(
            f"{config.folder} has no checkpoint to test; name a run with --path, "
            "or weights with --init"
        )
    return [best]


def name_of_data(config: RunConfig, name: str | None, trained: RunConfig | None) -> tuple[str, str]:
    """Return "test" or "validation", and the data's name. `name` is that of a loop's test set.

    Validation data is a test only for weights that it has not helped to choose.
    """
    is_new = config.mode == "test" and not (trained and trained.val_data == config.val_data)
    if test := name or config.test_data or (config.val_data if is_new else None):
        return "test", test
    whole = config.data or "the built-in data"
    return "validation", config.val_data or f"the validation part of {whole}"


def record_result(
    config: RunConfig, evaluation: Evaluation, tested: Path | str, step: int, **entries: str
) -> None:
    """Append a result with these `entries`, and print it.

    `tested` is a checkpoint, or the name of something else.
    """
    require(
        len(set(processes.all_gather((step, tested)))) == 1,
        "the processes tested different checkpoints",
    )

    def write() -> None:
        result = {
            **evaluation.means,
            "training_steps": step,
            "checkpoint": str(tested),
            "weights": weights_id(tested) if isinstance(tested, Path) else None,
            **entries,
            "after_training": config.mode == "train",
            "tasks": evaluation.tasks,
        }
        add_result(config.folder, result)

    processes.on_main_process(write)
    headline = {key: value for key, value in evaluation.means.items() if "/" not in key}
    logger.info(f"{entries['split']} of {tested}: {format_values(headline)}")

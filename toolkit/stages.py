"""Stages: runs that train one after another, before the run that they belong to."""

import dataclasses
import gc
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from toolkit import observing, stopping
from toolkit.checkpoint.run_folder import require_still_there
from toolkit.config.run_config import Config, RunConfig
from toolkit.config.settings import check_settings
from toolkit.console import logger
from toolkit.data.sampling import check_batch_size
from toolkit.distributed import processes
from toolkit.distributed.accelerator import forget_accelerate_state, make_accelerator
from toolkit.errors import UserError, require
from toolkit.logs.progress import Progress
from toolkit.start import begin, find_start, restore_from_mirror, review_settings


def stage_config(config: RunConfig, name: str, kind: type[Config], **settings: Any) -> Config:
    """Make the config of a stage, whose run folder is `stages/NAME` inside that of `config`.

    Args:
        config: The run's. The stage inherits its settings, but for its length and its stages.
        name: The stage's name.
        kind: The stage's config class.
        **settings: The values in which the stage differs.
    """
    require(re.fullmatch(r"[\w-]+", name), f"the stage name {name!r} must be letters, digits or _")
    names = {field.name for field in dataclasses.fields(kind)} - {"stages", "resume", "profile"}
    names -= {"steps", "schedule_steps", *["epochs"] * kind.epochs_set_length}
    inherited = {key: value for key, value in vars(config).items() if key in names}
    settings["path"] = str(config.folder / "stages" / name)
    return kind(**inherited | settings)


def earlier_stages(
    config: RunConfig,
    stages: Sequence[Config],
    data: Mapping[str, str] | None = None,
    costs: Sequence[float] = (),
) -> Iterator[Config]:
    """Yield each stage in turn for the caller to train, unless the run itself has a checkpoint.

    Before the first, every stage's settings are checked, and the run's folder is locked and
    recorded. Each stage is a run of its own, so it resumes, and a finished one trains nothing.

    Args:
        config: The run's.
        stages: Their configs, from `stage_config`.
        data: The fingerprints that the run's `Run` will get.
        costs: The relative work of each stage and then of the run, to forecast the time left.

    Example:
        for stage in earlier_stages(config, [stage_config(config, "warm_up", Config, steps=100)]):
            train(stage)
    """
    if not stages or config.mode != "train":
        return
    observing.observer.starting(config)
    make_accelerator(config)  # This connects the processes.
    forget_accelerate_state()
    processes.on_main_process(lambda: restore_from_mirror(config))
    if not processes.on_main_process(lambda: find_start(config).is_fresh):
        return
    processes.on_main_process(lambda: _check(stages))
    with stopping.time_limit(hands_on=True), ExitStack() as lock:
        begin(config, data or {}, lock)
        runs: list[RunConfig] = [*stages, config]
        plan = (f"  {run.describe_training()}, in {run.folder}" for run in runs)
        logger.info("\n".join(["stages:", *plan]))
        lock.callback(setattr, Progress, "later_work", 0.0)
        for index, stage in enumerate(stages):
            if costs and costs[index]:
                Progress.later_work = sum(costs[index + 1 :]) / costs[index]
            require_still_there(config.folder)
            yield stage
            gc.collect()  # Prepared networks refer to themselves, and would keep their memory.
            if stopping.StopRequest.has_stopped_worker:
                return
    logger.info("")


def _check(stages: Sequence[RunConfig]) -> None:
    for stage in stages:
        try:
            check_settings(stage)
            check_batch_size(stage.batch_size, stage.accumulate, processes.world_size())
            review_settings(find_start(stage))
        except UserError as error:
            raise UserError(f"in the stage {stage.folder.name}, {error}") from None

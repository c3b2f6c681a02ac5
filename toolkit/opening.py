"""Taking a run's or a stage's folder: locking it, settling the config, and finding the start."""

import dataclasses
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from toolkit.checkpoint import resuming, run_folder
from toolkit.checkpoint.results import set_aside_if_damaged
from toolkit.checkpoint.saver import starting_checkpoint
from toolkit.config import settings
from toolkit.config.run_config import Config, RunConfig
from toolkit.console import logger
from toolkit.data.sampling import check_batch_size
from toolkit.distributed import processes
from toolkit.distributed.devices import cores_per_process
from toolkit.distributed.launching import launched_processes
from toolkit.distributed.notebooks import is_notebook_worker
from toolkit.errors import UserError, file_problems_as_user_errors, require
from toolkit.logs import plan
from toolkit.logs.trackers import check_trackers


def open_run(
    config: Config, data: Mapping[str, str], cleanup: ExitStack
) -> tuple[Config, Path | None]:
    """The full config, and the checkpoint to train on from. Every process must call it."""
    if config.mode == "train":
        check_batch_size(config.batch_size, config.accumulate, processes.world_size())
    config, start = processes.on_main_process(lambda: _open(config, data, cleanup))
    launch = processes.on_main_process(lambda: run_folder.launch_id(config.folder))
    require(
        all(processes.all_gather(run_folder.launch_id(config.folder) == launch)),
        f"the run folder {config.folder} must be on a file system that all machines share",
    )
    return config, start


@file_problems_as_user_errors()
def _open(
    config: Config, data: Mapping[str, str], cleanup: ExitStack
) -> tuple[Config, Path | None]:
    count = processes.world_size()
    check_trackers(config.log_with)
    run_folder.check_usable(config)
    cleanup.enter_context(run_folder.locked(config.folder))
    config = resuming.without_applied_resume(config)
    inherited = resuming.inherit(config, cores_per_process(), count)
    if is_notebook_worker():
        inherited["threads"] = 1
    config = dataclasses.replace(config, **inherited)  # type: ignore[arg-type]
    set_aside_if_damaged(config.folder)
    start, changes = None, []
    source = config.config or run_folder.preset_of(config.folder)
    defaults = plan.defaults_of(type(config), source)
    if config.mode == "train":
        changes = resuming.review_changes(config, data, count)
        start = starting_checkpoint(config)
        _write_record(config, data, start, defaults)
    if not run_folder.is_stage(config.folder):  # A stage's settings were shown with its run's.
        logger.info(plan.describe(config, source, defaults))
    else:
        logger.info(f"\n{config.mode} in {config.folder}")
    for change in changes:
        logger.info(f"changed {change}")
    return config, start


def _write_record(
    config: RunConfig, data: Mapping[str, str], start: Path | None, defaults: dict[str, str]
) -> None:
    folder = config.folder
    earlier = run_folder.record_of(folder) if run_folder.keeps_settings(folder) else {}
    first_defaults = defaults | earlier.get("defaults", {})
    warnings = resuming.problems_with_saved_settings(config)
    for warning in warnings + plan.edited_defaults(config, first_defaults, defaults):
        logger.warning(warning)
    resume = {"resume": resuming.resume_entry(config, start)} if config.resume and start else {}
    run_folder.write(config, data, processes.world_size(), defaults=first_defaults, **resume)


def as_stage(stage: Config, name: str, run: RunConfig) -> Config:
    """The config of an earlier stage, with its folder set. Its mistakes are refused now.

    Args:
        stage: The stage's settings.
        name: Its folder's name under `stages/`.
        run: The config of the run that it belongs to.
    """
    stage = dataclasses.replace(stage, path=str(run.folder / "stages" / name), resume=None)
    try:
        settings.check_settings(stage)
        if stage.mode == "train":
            check_batch_size(stage.batch_size, stage.accumulate, launched_processes())
            resuming.review_changes(stage, {}, None)
    except UserError as error:
        raise UserError(f"in the stage {name}, {error}") from None
    return stage

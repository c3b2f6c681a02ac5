"""Taking a run folder for one launch: locking it, settling the config, and finding the start."""

import dataclasses
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from toolkit import devices, notebooks, processes, run_folder, saving, trackers
from toolkit.config import Config, to_yaml
from toolkit.errors import require, say
from toolkit.loader import check_batch_size


def open_run(
    config: Config, data: Mapping[str, str], cleanup: ExitStack
) -> tuple[Config, Path | None]:
    """The full config, and the checkpoint to train on from. Every process must call it."""
    if config.mode == "train":
        check_batch_size(config.batch_size, config.accumulate, processes.count())
    config, start = processes.on_main(lambda: _open(config, data, cleanup))
    launch = processes.on_main(lambda: run_folder.launch_id(config.folder))
    require(
        all(processes.gather(run_folder.launch_id(config.folder) == launch)),
        f"the run folder {config.folder} must be on a file system that all machines share",
    )
    return config, start


def _open(
    config: Config, data: Mapping[str, str], cleanup: ExitStack
) -> tuple[Config, Path | None]:
    count = processes.count()
    trackers.check(config.log_with)
    run_folder.check_usable(config)
    cleanup.enter_context(run_folder.locked(config.folder))
    inherited = run_folder.inherit(config, devices.cores_per_process(), count)
    if notebooks.is_worker():
        inherited["threads"] = 1
    config = dataclasses.replace(config, **inherited)  # type: ignore[arg-type]
    start, changes = None, []
    if config.mode == "train":
        changes = run_folder.review_changes(config, data, count)
        start = saving.starting_checkpoint(config)
        run_folder.write(config, data, count)
    if not run_folder.is_stage(config.folder):  # A stage's settings were shown with its run's.
        say(to_yaml(config).rstrip())
    say(f"\n{config.mode} in {config.folder}")
    for change in changes:
        say(f"changed {change}")
    return config, start

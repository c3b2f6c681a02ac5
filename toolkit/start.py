"""What a launch starts from: its folder, its settings, its weights and its data.

- The folder is `--path`, or the name that the command gives.
- The settings are the command's. The saved ones stand in only for a test, and for a command that
  names its folder and gives no config. Otherwise a difference in the experiment is refused.
- The weights are those of `--resume`, the newest whole checkpoint or `--init`, or else fresh.
- The data is the same as before, or the launch is refused.

A branch is a new folder with `--resume` from another run's checkpoint. Its settings may differ.

`find_start` decides, and only reads. `begin` locks the folder, and then records that decision.
"""

import dataclasses
import os
import uuid
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, Generic

from toolkit import files
from toolkit.checkpoint import discovery, results, run_folder, storage
from toolkit.checkpoint.mirror import Mirror
from toolkit.checkpoint.models import SavedModel, find_model, identity_of
from toolkit.checkpoint.saved_settings import SavedSettings, read_saved_settings
from toolkit.config import loading
from toolkit.config.run_config import BIT_CHANGING_KEYS, Config
from toolkit.console import logger
from toolkit.data.fingerprints import fingerprint
from toolkit.data.sampling import check_batch_size
from toolkit.distributed import processes
from toolkit.distributed.accelerator import is_notebook_worker
from toolkit.errors import UserError, file_problems_as_user_errors, require
from toolkit.logs.trackers import check_trackers

_NEW_RUN = "start a new run with another --path, adding --init to begin from this one's weights"
_OTHER_BITS = "(no longer bit-identical to an unchanged run)"
# The runs for which this program's command names no initial weights, but takes the saved name.
_named_by_folder: set[Path] = set()


@dataclass(frozen=True)
class Start(Generic[Config]):
    """The answer of `find_start`."""

    config: Config
    """The settings of this launch."""
    saved: SavedSettings[Config] | None = None
    """The settings of the run or checkpoint that this launch carries on, if there is one."""

    @cached_property
    def checkpoint(self) -> Path | None:
        """The checkpoint to train on from. Finding it reads all of its files."""
        resume, folder = self.config.resume, self.config.folder
        found = (
            discovery.find_checkpoints(resume) if resume else discovery.checkpoints_in_run(folder)
        )
        require(
            not resume or len({checkpoint.parent for checkpoint in found}) == 1,
            f"{resume} holds several runs; name the one to resume",
        )
        if resume and len(found) == 1:
            storage.verify(found[0])
            return found[0]
        newest = next(discovery.verified(reversed(found)), None)
        require(newest or not resume, f"every checkpoint at {resume} is damaged")
        return newest

    @property
    def is_fresh(self) -> bool:
        """Whether no checkpoint supplies the weights, so that `--init` and the like apply."""
        if self.config.resume:
            return False
        if self.config.mode == "test":
            return not discovery.checkpoints_in_run(self.config.folder)
        return self.checkpoint is None

    @property
    def is_branch(self) -> bool:
        """Whether this launch begins a new run from another's checkpoint."""
        is_foreign = self.saved and self.saved.folder != self.config.folder
        return bool(is_foreign and self.config.mode == "train")

    @property
    def tested_model(self) -> SavedModel | Path | None:
        """The model that `-m test --init` tests. It brings its own architecture."""
        init = self.config.init
        return find_model(init) if init and self.config.mode == "test" and self.is_fresh else None


def find_start(config: Config, flags: Mapping[str, Any] | None = None) -> Start[Config]:
    """Decide what a launch starts from. Nothing is written, so a recipe may ask before its `Run`.

    Args:
        config: The settings that were asked for.
        flags: The command line that gave them, if one did. Only then can saved settings stand in.
    """
    if flags is not None and config.resume and not (config.path or config.job_name):
        config = dataclasses.replace(config, path=_run_that_holds(config.resume))
    config = _without_applied_resume(config)
    kind, origin = type(config), _origin(config)
    saved = read_saved_settings(kind, origin) if origin else None
    if flags is None:
        return Start(config, saved)

    source = flags.get("config")
    others = {key: value for key, value in flags.items() if key != "config"}
    others |= {"path": config.path, "resume": config.resume, "mirror": config.mirror}
    _named_by_folder.discard(config.folder.absolute())
    names_folder = config.job_name or flags.keys() & {"path", "resume"}
    if saved and (config.mode == "test" or (names_folder and not source)):
        # A test that repeats the run's preset must not undo the flags that it was trained with.
        is_repeated = source in loading.preset_names(kind) and source == saved.record.get("config")
        others["path"] = str(config.folder)
        if not flags.keys() & set(kind.weight_keys):
            _named_by_folder.add(config.folder.absolute())
        config = loading.apply_layers(saved.config, None if is_repeated else source, others)
    elif not source and (preset := config.default_preset()):
        return find_start(loading.apply_layers(kind(), preset, others))
    return Start(config, saved)


def _run_that_holds(resume: str) -> str | None:
    # The path is tried first, since a checkpoint that was resumed from may be pruned by now.
    named = files.user_path(resume)
    owner = named.parent.name == "checkpoints" and run_folder.owner(named)
    owner = owner or run_folder.owner(discovery.find_checkpoints(resume)[-1])
    return str(owner) if owner else None


def _resume_name(config: Config) -> str:
    """Return `config.resume` relative to the run, so that the two may move together."""
    return os.path.relpath(files.user_path(config.resume or "").resolve(), config.folder.resolve())


def _without_applied_resume(config: Config) -> Config:
    """Apply `--resume` only once, so that a requeued job goes on from where it got to."""
    if not config.resume or config.mode != "train":
        return config
    entry = run_folder.record_of(config.folder).get("resume") or {}
    steps = map(discovery.step_of, discovery.checkpoints_in_run(config.folder))
    is_applied = entry.get("rewound") and entry.get("from") == _resume_name(config)
    if not (is_applied and any(step >= entry["step"] for step in steps)):
        return config
    logger.info(
        f"--resume {config.resume} was applied at an earlier launch, so this one goes on from the "
        "newest checkpoint. To start from there again, give another --path"
    )
    return dataclasses.replace(config, resume=None)


def _origin(config: Config) -> Path | None:
    """Return the run or checkpoint whose settings this launch carries on."""
    folder = config.folder
    if config.resume:
        checkpoint = discovery.find_checkpoints(config.resume)[-1]
        is_foreign = run_folder.owner(checkpoint) != folder.absolute()
        if not run_folder.has_progress(folder) or (config.mode == "test" and is_foreign):
            return checkpoint if (checkpoint / loading.CONFIG_FILE).exists() else None
    return folder if run_folder.recipe_of(folder) and run_folder.keeps_settings(folder) else None


def _trained_settings(start: Start[Config]) -> SavedSettings[Config] | None:
    """Return the saved settings if there is a checkpoint, as other settings would spoil that."""
    config = start.config
    return start.saved if config.resume or run_folder.has_progress(config.folder) else None


def review_settings(start: Start[Config]) -> list[str]:
    """Describe each setting that this launch changes, or refuse a change to the experiment."""
    config, saved = start.config, _trained_settings(start)
    if not saved:
        return []
    # While only earlier stages have trained, each of them checks its own settings.
    unchecked = () if config.resume or discovery.checkpoints_in_run(config.folder) else ("stages.",)
    notes, refused = [], []
    for key, (old, new) in loading.differences(saved.config, config).items():
        change = f"{key}: {old} -> {new}"
        if key in BIT_CHANGING_KEYS:
            notes.append(f"{change} {_OTHER_BITS}")
        elif not (start.is_branch or config.allows_change(key) or key.startswith(unchecked)):
            refused.append(change)
        elif not (config.pending_epochs and key in ("steps", "epochs", "schedule_steps")):
            notes.append(change)
    if not (start.is_branch or config.folder.absolute() in _named_by_folder):
        recorded = saved.record.get("weights", {})
        refused += [
            f"{key} has other weights now"
            for key, identity in _initial_weights(config).items()
            if identity and recorded.get(key) not in (None, identity)
        ]
    require(
        not refused,
        f"{saved.folder} was trained with other settings ({'; '.join(refused)}). To go on with "
        f"the saved ones, give --path {config.folder} and no config or differing flag. "
        f"Or {_NEW_RUN}",
    )
    return notes


def _initial_weights(config: Config) -> dict[str, str | None]:
    named = {key: attrgetter(key)(config) for key in config.weight_keys}
    return {key: identity_of(model) for key, model in named.items() if model}


def default_fingerprints(config: Config) -> dict[str, str]:
    """Fingerprint what the data settings name, for a recipe that gives none of its own."""
    names = {
        key: getattr(config, key) for key in ("data", "val_data") if key not in config.may_change
    }
    # Data that holds the run folder changes with every step, so only its name counts.
    return {
        key: files.digest([name])
        if not name or config.folder.resolve().is_relative_to(files.user_path(name).resolve())
        else fingerprint(name, cache=config.cache)
        for key, name in names.items()
    }


def _review_data(config: Config, saved: SavedSettings[Config], data: Mapping[str, str]) -> None:
    """Refuse data other than what the run was trained on. Data that has only moved is the same."""
    old, new = saved.config.data, config.data
    if old != new and "data" in data.keys() - saved.record.get("data", {}).keys():
        # The run has no fingerprint, so the two paths are compared while both exist.
        old_exists, new_exists = (
            bool(name and files.user_path(name).exists()) for name in (old, new)
        )
        if old and new_exists and not old_exists:
            logger.warning(f"{old} is gone, so {new} is taken to be the same data")
        elif not (old_exists and new_exists and fingerprint(old) == fingerprint(new)):
            raise UserError(
                f"{saved.folder} was trained on other data ({old} -> {new}); {_NEW_RUN}"
            )
    used = data.keys() - {"test_data"}
    changed = " and ".join(sorted(key for key in used if not saved.has_fingerprint(key, data[key])))
    has_same_paths = (old, saved.config.val_data) == (new, config.val_data)
    if changed and saved.has_other_fingerprints and has_same_paths:
        logger.warning(
            f"{saved.folder} has no record of the content of {changed}, so it goes on with the "
            "files as they are now, and records those"
        )
    elif changed:
        raise UserError(
            f"{saved.folder} was trained on other data (the content of {changed} differs); "
            + _NEW_RUN
        )


def restore_from_mirror(config: Config) -> None:
    """Fetch the run from `config.mirror`, if that has come further than the run folder has."""
    if config.mirror and not run_folder.is_stage(config.folder):
        run_folder.check_usable(config)
        Mirror(config).restore()


def begin(config: Config, data: Mapping[str, str], cleanup: ExitStack) -> Start[Config]:
    """Lock the run folder, decide the start, and record it. Every process must call this.

    Args:
        config: The settings that were asked for.
        data: The fingerprint of each data setting.
        cleanup: Holds the lock until it is closed.
    """
    if config.mode == "train":
        check_batch_size(config.batch_size, config.accumulate, processes.world_size())
    start = processes.on_main_process(lambda: _begin(config, data, cleanup))
    launches = processes.all_gather(run_folder.launch_id(config.folder))
    require(
        len(set(launches)) == 1,
        f"the run folder {config.folder} must be on a file system that all machines share",
    )
    return start


@file_problems_as_user_errors()
def _begin(config: Config, data: Mapping[str, str], cleanup: ExitStack) -> Start[Config]:
    check_trackers(config.log_with)
    restore_from_mirror(config)
    run_folder.check_usable(config)
    cleanup.enter_context(run_folder.locked(config.folder))
    results.set_aside_if_damaged(config.folder)
    start = _with_first_launch_values(find_start(config))
    config, saved, changes = start.config, start.saved, []
    earlier = saved.record if saved and saved.folder == config.folder else {}
    source = config.config or earlier.get("config")
    defaults = loading.defaults_of(type(config), source)
    if config.mode == "train":
        changes = review_settings(start)
        if trained := _trained_settings(start):
            _review_data(config, trained, data)
            if (count := trained.record.get("processes")) != processes.world_size():
                changes.append(f"processes: {count} -> {processes.world_size()} {_OTHER_BITS}")
        first_defaults = defaults | earlier.get("defaults", {})
        edited = loading.edited_defaults(config, first_defaults, defaults)
        for warning in (saved.warnings if saved else []) + edited:
            logger.warning(warning)
        run_folder.write(
            config,
            id=run_folder.record_of(config.folder).get("id") or uuid.uuid4().hex,
            parent=str(start.checkpoint) if start.is_branch else earlier.get("parent"),
            weights=earlier.get("weights", {}) if trained else _initial_weights(config),
            config=source,
            processes=processes.world_size(),
            data=dict(data),
            stepped=bool(earlier),
            resume=_resume_entry(start) or earlier.get("resume"),
            defaults=first_defaults,
        )

    if run_folder.is_stage(config.folder):  # A stage's settings were shown with its run's.
        logger.info(f"\n{config.mode} in {config.folder}")
    else:
        logger.info(loading.describe(config, source, defaults))
    for change in changes:
        logger.info(f"changed {change}")
    return start


def _resume_entry(start: Start[Config]) -> dict[str, Any] | None:
    """Return what the run's record keeps of `--resume`, so that it applies only once."""
    if not (start.checkpoint and start.config.resume):
        return None
    step = files.read_json(start.checkpoint / storage.MANIFEST)["step"]
    return {"from": _resume_name(start.config), "step": step}


def _with_first_launch_values(start: Start[Config]) -> Start[Config]:
    """Fill in `threads` and `schedule_steps`, which a run keeps from its first launch."""
    config, trained, cores = start.config, _trained_settings(start), processes.cores_per_process()
    first = trained.config if trained else config
    threads = config.threads or first.threads or cores
    has_other_count = trained and trained.record.get("processes") != processes.world_size()
    if has_other_count and threads == first.threads:
        threads = min(threads, cores)
    # With epochs that are still to be counted, `Run.batches` sets the schedule's length.
    own_length = None if config.pending_epochs else max(config.steps, 1)
    config = dataclasses.replace(
        config,
        threads=1 if is_notebook_worker() else threads,
        schedule_steps=config.schedule_steps or first.schedule_steps or own_length,
    )
    return Start(config, start.saved)

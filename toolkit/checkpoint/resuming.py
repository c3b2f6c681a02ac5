"""Carrying on a run: which settings it takes from its folder, and which of them may change."""

import dataclasses
import fnmatch
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from toolkit import files
from toolkit.checkpoint import run_folder
from toolkit.checkpoint.discovery import (
    checkpoints_in_run,
    find_checkpoints,
    newest_manifest,
    step_of,
)
from toolkit.checkpoint.storage import MANIFEST, manifest_of, verify
from toolkit.config import settings
from toolkit.config.added_settings import ADDED_SETTINGS
from toolkit.config.loading import (
    CONFIG_FILE,
    LAUNCH_KEYS,
    apply_layers,
    preset_names,
    saved_config,
)
from toolkit.config.run_config import Config, RunConfig
from toolkit.console import logger
from toolkit.errors import UserError, require

DATA_VERSION = 2
_HARMLESS = (
    *("steps", "epochs", "save_every", "validate_every", "log_every", "keep", "timeout_minutes"),
    *("workers", "cache_dir", "data", "val_data", "save_minutes", "max_hours", "log_with"),
)
_ENDS_BIT_IDENTITY = (
    *("schedule_steps", "accumulate", "processes", "threads"),
    *("precision", "plain", "compile", "graphs", "sync_batch_norm", "deterministic"),
)
_WAY_ON = "Start a new run with another --path, adding --init to begin from this one's weights"


def with_saved_settings(config: Config, source: str | None, flags: dict[str, Any]) -> Config:
    """A command line's config, with what it leaves out supplied by the run that it names.

    Args:
        config: The defaults, with `source` and `flags` laid over them.
        source: The preset or file of `-c`.
        flags: The other flags.
    """
    kind, flags = type(config), dict(flags)
    if config.resume and not (config.path or config.job_name):
        # By its path first, since a checkpoint that was applied may have been pruned since.
        named = files.user_path(config.resume)
        owner = named.parent.name == "checkpoints" and run_folder.owner(named)
        if owner := owner or run_folder.owner(find_checkpoints(config.resume)[-1]):
            flags["path"] = str(owner)
            config = dataclasses.replace(config, path=str(owner))
    config = without_applied_resume(config)
    origin = config.folder
    is_run = run_folder.recipe_of(origin) and run_folder.keeps_settings(origin)
    if config.resume:
        checkpoint = find_checkpoints(config.resume)[-1]
        is_foreign = run_folder.owner(checkpoint) != origin.absolute()
        if not is_run or (config.mode == "test" and is_foreign):
            origin = checkpoint
    elif not is_run:
        return config
    recipe = run_folder.recipe_of(origin) or (manifest_of(origin) or {}).get("recipe")
    if not recipe:
        return config
    require(recipe == kind.recipe, f"{origin} belongs to the {recipe} recipe, not {kind.recipe}")
    # The same preset again adds nothing, and would undo the first launch's flags.
    same_preset = source in preset_names(kind) and source == run_folder.preset_of(origin)
    flags.setdefault("path", str(config.folder))
    resumed = apply_layers(saved_settings(kind, origin), None if same_preset else source, flags)
    return dataclasses.replace(resumed, resume=config.resume)


def resume_entry(config: RunConfig, start: Path) -> dict[str, Any]:
    """For the run's record: what `config.resume` names, and the step of its checkpoint `start`."""
    return {"from": _resume_name(config), "step": files.read_json(start / MANIFEST)["step"]}


def _resume_name(config: RunConfig) -> str:
    """Relative to the run, so that the two may move together."""
    named = files.user_path(config.resume or "").resolve()
    return os.path.relpath(named, config.folder.resolve())


def without_applied_resume(config: Config) -> Config:
    """`resume` applies once, so that a requeued job goes on from where it got to."""
    if not config.resume or config.mode != "train":
        return config
    entry = run_folder.record_of(config.folder).get("resume") or {}
    if not entry.get("rewound") or entry.get("from") != _resume_name(config):
        return config
    if not any(step_of(folder) >= entry["step"] for folder in checkpoints_in_run(config.folder)):
        return config
    logger.info(
        f"--resume {config.resume} was applied at an earlier launch, so this one goes on from the "
        "newest checkpoint. To start from there again, give another --path"
    )
    return dataclasses.replace(config, resume=None)


def saved_settings(kind: type[Config], folder: Path) -> Config:
    """The settings, of class `kind`, that the run or checkpoint in `folder` was trained with.

    A run's `config.yml` is believed only where it agrees with its newest checkpoint's verified
    copy, and for the keys that may change on resume.
    """
    return _read_saved(kind, folder)[0]


def problems_with_saved_settings(config: RunConfig) -> list[str]:
    """A warning for each thing that `saved_settings` passes over, for the run of `config`."""
    folder = run_folder.origin(config)
    return _read_saved(type(config), folder)[1] if folder else []


def _verified_copy(folder: Path) -> Path:
    """The folder with the `config.yml` to trust: the newest checkpoint, if the run has one."""
    if manifest_of(folder):
        verify(folder, only=[CONFIG_FILE])
    newest = newest_manifest(checkpoints_in_run(folder), only=[CONFIG_FILE])
    return newest[0] if newest else folder


def _read_saved(kind: type[Config], folder: Path) -> tuple[Config, list[str]]:
    copy, path, removed = _verified_copy(folder), folder / CONFIG_FILE, list[str]()
    trusted = saved_config(kind, copy, removed)
    problems = [f"the saved setting {key} no longer exists, and is ignored" for key in removed]
    if copy == folder:
        return trusted, problems
    try:
        lost = settings.read_yaml(copy / CONFIG_FILE).keys() - settings.read_yaml(path).keys()
        is_whole = lost <= {*removed, *ADDED_SETTINGS} and files.read_text(path).endswith("\n")
        require(is_whole, f"{path} is cut short")
        before, after = _flat(trusted), _flat(saved_config(kind, folder))
    except UserError as damage:
        return trusted, [*problems, f"{damage}; using the copy in {copy}"]
    changed = [key for key in before | after if before.get(key) != after.get(key)]
    allowed = {key: after[key] for key in changed if key in after and _may_change(trusted, key)}
    if edits := [
        f"{key}: {before.get(key)} -> {after.get(key)}" for key in changed if key not in allowed
    ]:
        problems.append(f"{path} was edited ({'; '.join(edits)}); using the values in {copy}")
    return settings.override(trusted, allowed), problems


def _flat(config: RunConfig) -> dict[str, Any]:
    pairs = settings.flatten(settings.as_plain(config))
    return {key: value for key, value in pairs if key not in ("config", *LAUNCH_KEYS)}


def _may_change(config: RunConfig, key: str, *more: str) -> bool:
    # Where a subclass has taken one of the shared names, the setting means something else.
    shared = {*_HARMLESS, *_ENDS_BIT_IDENTITY} - config._taken_names
    patterns = (*shared, *config.may_change, *more)
    return any(fnmatch.filter(settings.spellings(config, key), pattern) for pattern in patterns)


def data_version(config: RunConfig) -> int:
    """How the run of `config` lists, splits and reads its files: 1 if release 0.1.0 began it.

    A run keeps the version that it began with, so that it still resumes on the same samples.
    """
    if "data_version" in config._taken_names:
        return DATA_VERSION
    if config.data_version:
        require(
            1 <= config.data_version <= DATA_VERSION,
            f"data_version must be from 1 to {DATA_VERSION}, not {config.data_version}",
        )
        return config.data_version
    folder = run_folder.origin(config)
    if not folder and run_folder.is_stage(config.folder):
        folder = config.folder.parent.parent
    if not folder:
        return DATA_VERSION
    saved = settings.read_yaml(_verified_copy(folder) / CONFIG_FILE).get("data_version", "1")
    return settings.parse_value(int | None, saved, "data_version") or DATA_VERSION


def inherit(config: RunConfig, threads: int, processes: int) -> dict[str, int]:
    """Values for the settings that the first launch fixes."""
    folder = run_folder.origin(config)
    saved = saved_settings(type(config), folder) if folder else config
    recorded = config.threads or saved.threads or threads
    if folder and recorded == saved.threads and _facts(folder).get("processes") != processes:
        recorded = min(recorded, threads)
    length = config.schedule_steps or saved.schedule_steps or max(config.steps, 1)
    return {"threads": recorded, "schedule_steps": length, **_data_version_setting(config)}


def _data_version_setting(config: RunConfig) -> dict[str, int]:
    return {} if "data_version" in config._taken_names else {"data_version": data_version(config)}


def _facts(folder: Path) -> dict[str, Any]:
    return run_folder.record_of(folder) or manifest_of(folder) or {}


def review_changes(config: RunConfig, data: Mapping[str, str], processes: int | None) -> list[str]:
    """Describe what this launch changes in a run under way, or refuse it."""
    folder = run_folder.origin(config)
    if folder is None:
        return []
    facts = _facts(folder)
    before = _flat(saved_settings(type(config), folder)) | {"processes": facts.get("processes")}
    after = _flat(config) | {"processes": processes, **_data_version_setting(config)}
    # While only earlier stages have trained, each of them checks its own settings.
    stages = [] if checkpoints_in_run(config.folder) or config.resume else ["stages.*"]

    notes, refused = [], []
    for key in before | after:
        old, new = before.get(key), after.get(key)
        if old == new:
            continue
        change = f"{key}: {old} -> {new}"
        if key in _ENDS_BIT_IDENTITY and key not in config._taken_names:
            notes.append(f"{change} (no longer bit-identical to an unchanged run)")
        elif _may_change(config, key, *stages):
            notes.append(change)
        else:
            refused.append(change)
    # Either record may be the damaged one, and neither could match other data by chance.
    records = [facts, manifest_of(_verified_copy(folder)) or facts]
    refused += (
        f"{key}: its files' names or sizes differ"
        for key, fingerprint in data.items()
        if all(record.get("data", {}).get(key, fingerprint) != fingerprint for record in records)
    )
    if refused:
        raise UserError(
            f"{folder} was trained with other settings ({'; '.join(refused)}). {_WAY_ON}"
        )
    return notes

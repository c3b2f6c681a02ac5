"""The run folder's identity, and the rules for carrying on in one that exists."""

import dataclasses
import fnmatch
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from toolkit import files
from toolkit.checkpoint.discovery import checkpoints_in_run, find_checkpoints
from toolkit.checkpoint.storage import FORMAT_VERSION, check_version, manifest_of, weights_id
from toolkit.config import settings
from toolkit.config.loading import CONFIG_FILE, LAUNCH_KEYS, saved_config, to_yaml
from toolkit.config.run_config import RunConfig
from toolkit.errors import UserError, require

RECORD = "run.json"
METRICS = "metrics.jsonl"
RESULTS = "results.json"
_LOCK, _LAUNCH = ".lock", ".launch"
_HARMLESS = (
    *("steps", "save_every", "validate_every", "log_every", "keep"),
    *("workers", "cache_dir", "data", "val_data", "save_minutes", "max_hours", "log_with"),
)
_ENDS_BIT_IDENTITY = (
    *("schedule_steps", "accumulate", "processes", "threads"),
    *("precision", "plain", "compile", "deterministic"),
)
# Long enough for the processes of a killed launch to notice and let go.
_LOCK_SECONDS = 3
_WAY_ON = "Start a new run with another --path, adding --init to begin from this one's weights"


def _record(folder: Path) -> dict[str, Any]:
    if not (folder / RECORD).is_file():
        return {}
    record = files.read_json(folder / RECORD)
    if not isinstance(record, dict) or "format_version" not in record:
        return {}
    check_version(record["format_version"], folder)
    return record


def recipe_of(folder: Path) -> str | None:
    """The recipe that made `folder`, if that is a run folder."""
    return _record(folder).get("recipe") if (folder / CONFIG_FILE).is_file() else None


def preset_of(folder: Path) -> str | None:
    return _record(folder).get("config")


def owner(checkpoint: Path) -> Path | None:
    """The run folder that a checkpoint lies in."""
    return next((folder for folder in checkpoint.absolute().parents[:3] if recipe_of(folder)), None)


def is_stage(folder: Path) -> bool:
    """Whether `folder` is an earlier stage of another run."""
    return folder.parent.name == "stages" and recipe_of(folder.parent.parent) is not None


def has_progress(folder: Path) -> bool:
    return bool(checkpoints_in_run(folder) or any(folder.glob("stages/*/checkpoints/step-*")))


def check_usable(config: RunConfig) -> None:
    """Refuse a folder whose files this run would overwrite."""
    folder = config.folder
    require(not folder.is_file(), f"the run folder {folder} is a file; choose another --path")
    recipe = _record(folder).get("recipe")
    if recipe:
        require(
            recipe == config.recipe,
            f"{folder} belongs to the {recipe} recipe; choose another --path",
        )
        return
    for name in (CONFIG_FILE, RECORD, METRICS, "checkpoints"):
        require(
            not (folder / name).exists(),
            f"{folder} holds a {name} that is not from a Steadyloop run; choose another --path",
        )


def origin(config: RunConfig) -> Path | None:
    """The folder whose saved config this launch carries on from, if it carries on."""
    if has_progress(config.folder):
        return config.folder
    return find_checkpoints(config.resume)[-1] if config.resume else None


def inherit(config: RunConfig, threads: int, processes: int) -> dict[str, int]:
    """Values for the settings that the first launch fixes."""
    folder = origin(config)
    saved = saved_config(type(config), folder) if folder else config
    recorded = config.threads or saved.threads or threads
    if folder and recorded == saved.threads and _facts(folder).get("processes") != processes:
        recorded = min(recorded, threads)
    length = config.schedule_steps or saved.schedule_steps or max(config.steps, 1)
    return {"threads": recorded, "schedule_steps": length}


def _facts(folder: Path) -> dict[str, Any]:
    return _record(folder) or manifest_of(folder) or {}


def review_changes(config: RunConfig, data: Mapping[str, str], processes: int | None) -> list[str]:
    """Describe what this launch changes in a run under way, or refuse it."""
    folder = origin(config)
    if folder is None:
        return []
    facts = _facts(folder)
    saved = dataclasses.replace(saved_config(type(config), folder), config=config.config)
    before = dict(settings.flatten(settings.as_plain(saved)), processes=facts.get("processes"))
    after = dict(settings.flatten(settings.as_plain(config)), processes=processes)
    harmless = (*_HARMLESS, *config.may_change)
    if not checkpoints_in_run(config.folder) and not config.resume:
        harmless += ("stages.*",)  # Only earlier stages have trained, and each checks its own.

    notes, refused = [], []
    for key in {**before, **after}:
        old, new = before.get(key), after.get(key)
        if old == new or key in LAUNCH_KEYS:
            continue
        change = f"{key}: {old} -> {new}"
        if key in _ENDS_BIT_IDENTITY:
            notes.append(f"{change} (no longer bit-identical to an unchanged run)")
        elif any(fnmatch.filter(settings.spellings(config, key), pattern) for pattern in harmless):
            notes.append(change)
        else:
            refused.append(change)
    refused += (
        f"{key}: its files' names or sizes differ"
        for key, fingerprint in data.items()
        if facts.get("data", {}).get(key, fingerprint) != fingerprint
    )
    if refused:
        raise UserError(
            f"{folder} was trained with other settings ({'; '.join(refused)}). {_WAY_ON}"
        )
    return notes


def write(config: RunConfig, data: Mapping[str, str], processes: int) -> None:
    record = {
        "format_version": FORMAT_VERSION,
        "recipe": config.recipe,
        "config": config.config or preset_of(config.folder),
        "processes": processes,
        "data": dict(data),
    }
    # The record first: a kill between the two must not leave a config that looks foreign.
    files.write_json(config.folder / RECORD, record)
    files.write_text(config.folder / CONFIG_FILE, to_yaml(config))


def mark_finished(folder: Path) -> None:
    """Until a launch writes the record anew."""
    files.write_json(folder / RECORD, {**_record(folder), "finished": True})


def is_finished(folder: Path) -> bool:
    return _record(folder).get("finished", False)


def read_results(folder: Path) -> list[dict[str, Any]]:
    """The tests recorded in the run folder `folder`, oldest first."""
    return files.read_json(folder / RESULTS) if (folder / RESULTS).is_file() else []


def add_result(folder: Path, result: dict[str, Any]) -> None:
    files.write_json(folder / RESULTS, [*read_results(folder), result])


def has_final_result(folder: Path, checkpoint: Path) -> bool:
    """Whether the test that ends training has been run on these very weights."""
    weights = weights_id(checkpoint)
    return any(row["after_training"] and row["weights"] == weights for row in read_results(folder))


def launch_id(folder: Path) -> str | None:
    """An id that is new each time the folder is locked. Machines that share the folder agree."""
    try:
        # Listed first, which makes NFS forget that it once found no such file.
        return (folder / _LAUNCH).read_text() if folder / _LAUNCH in folder.iterdir() else None
    except OSError:
        return None


def is_in_use(folder: Path) -> bool:
    try:
        with filelock.FileLock(folder / _LOCK, timeout=0):
            return False
    except filelock.Timeout:
        return True
    except OSError:  # Someone else's folder, whose lock we may not try.
        return False


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder and keep other launches out. A new run that is refused is undone."""
    existed, was_run = folder.exists(), recipe_of(folder)
    lock = filelock.FileLock(folder / _LOCK, timeout=_LOCK_SECONDS)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
        (folder / _LAUNCH).write_text(uuid.uuid4().hex)
    except filelock.Timeout:
        raise UserError(
            f"the run folder {folder} is in use by another launch; wait for it, "
            "or choose another --path"
        ) from None
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}") from None
    try:
        yield
    except UserError:
        # Otherwise the corrected command would inherit the mistake from the saved config.
        if not (was_run or has_progress(folder) or read_results(folder)):
            for name in (CONFIG_FILE, METRICS, RECORD):
                (folder / name).unlink(missing_ok=True)
            if not existed:
                shutil.rmtree(folder, ignore_errors=True)
        raise
    finally:
        with suppress(OSError):
            (folder / _LAUNCH).unlink()
        lock.release()

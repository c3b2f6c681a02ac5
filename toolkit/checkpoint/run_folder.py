"""The run folder: its record, its lock, and how far it has come."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from toolkit import files
from toolkit.checkpoint import migrations
from toolkit.checkpoint.discovery import checkpoints_in_run, newest_manifest
from toolkit.checkpoint.storage import FORMAT_VERSION, METRICS, check_version
from toolkit.config.loading import CONFIG_FILE, to_yaml
from toolkit.config.run_config import RunConfig
from toolkit.errors import Crash, UserError, require, require_no_dangling_link

RECORD = "run.json"
_LOCK, _LAUNCH = ".lock", ".launch"
# Long enough for the processes of a killed launch to notice and let go.
_LOCK_SECONDS = 3


def record_of(folder: Path) -> dict[str, Any]:
    """Read `run.json`. If it is damaged or lost, the newest checkpoint's manifest stands in."""
    record, damage = None, None
    try:
        record = files.read_json(folder / RECORD) if (folder / RECORD).is_file() else None
    except UserError as error:
        damage = error
    if isinstance(record, dict) and "format_version" in record:
        check_version(record["format_version"], folder)
        return migrations.record(record)
    stand_in = newest_manifest(checkpoints_in_run(folder))
    if damage and not stand_in:
        raise damage
    kept = ("format_version", "recipe", "processes", "data")
    return {key: stand_in[1][key] for key in kept if key in stand_in[1]} if stand_in else {}


def _update_record(folder: Path, **changes: Any) -> None:
    record = record_of(folder)
    if record and record != record | changes:
        files.write_json(folder / RECORD, record | changes)


def recipe_of(folder: Path) -> str | None:
    """Return the recipe that made `folder`, if that is a run folder."""
    is_run = (folder / CONFIG_FILE).is_file() or checkpoints_in_run(folder)
    return record_of(folder).get("recipe") if is_run else None


def owner(checkpoint: Path) -> Path | None:
    """Return the run folder that a checkpoint lies in."""
    return next((folder for folder in checkpoint.absolute().parents[:3] if recipe_of(folder)), None)


def is_stage(folder: Path) -> bool:
    """Tell whether `folder` is an earlier stage of another run."""
    return folder.parent.name == "stages" and recipe_of(folder.parent.parent) is not None


def whole_run(folder: Path) -> Path:
    """Return the run that `folder` is a stage of, or else `folder`."""
    return folder.parent.parent if is_stage(folder) else folder


def has_progress(folder: Path) -> bool:
    return bool(checkpoints_in_run(folder) or any(folder.glob("stages/*/checkpoints/step-*")))


def keeps_settings(folder: Path) -> bool:
    """Tell whether the run has taken a step, so that a later launch may inherit its settings."""
    return has_progress(folder) or record_of(folder).get("stepped", False)


def check_usable(config: RunConfig) -> None:
    """Refuse a folder whose files this run would overwrite."""
    folder = config.folder
    for path in (folder / "checkpoints", *folder.glob("checkpoints/*"), *folder.glob("*")):
        require_no_dangling_link(path)
    require(not folder.is_file(), f"the run folder {folder} is a file; choose another --path")
    recipe = record_of(folder).get("recipe")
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


def write(config: RunConfig, /, **entries: Any) -> None:
    """Save a training launch's config, and a record with these `entries`."""
    record = {"format_version": FORMAT_VERSION, "recipe": config.recipe, **entries}
    # The record comes first, or a kill between the two would leave a config that looks foreign.
    files.write_json(config.folder / RECORD, record)
    files.write_text(config.folder / CONFIG_FILE, to_yaml(config))


def mark_rewound(folder: Path) -> None:
    """Note that this launch's `resume`, if it has one, has taken effect."""
    if resume := record_of(folder).get("resume"):
        _update_record(folder, resume={**resume, "rewound": True})


def mark_stepped(folder: Path) -> None:
    """Note that a step was taken with the saved settings. A stage's step counts for its run."""
    for run in {folder, whole_run(folder)}:
        _update_record(run, stepped=True)


def mark_finished(folder: Path) -> None:
    """Mark the run as finished, until a later launch writes its record anew."""
    _update_record(folder, finished=True)


def is_finished(folder: Path) -> bool:
    return record_of(folder).get("finished", False)


def launch_id(folder: Path) -> str | None:
    """Return an id that is new each time the folder is locked.

    Machines that share the folder agree.
    """
    try:
        # Listing the folder makes NFS forget that it once found no such file.
        return (folder / _LAUNCH).read_text() if folder / _LAUNCH in folder.iterdir() else None
    except OSError:
        return None


def require_still_there(folder: Path) -> None:
    """Stop a launch whose folder has been deleted, and which would go on writing half a run."""
    if not os.path.exists(folder / _LAUNCH):  # noqa: PTH110  (Path's may raise.)
        raise Crash(f"the run folder {folder} was deleted while the run was using it")


def is_in_use(folder: Path) -> bool:
    try:
        with filelock.FileLock(folder / _LOCK, timeout=0):
            return False
    except filelock.Timeout:
        return True
    except OSError:  # The folder is someone else's, and we may not try its lock.
        return False


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder and keep other launches out."""
    before = set(folder.iterdir()) if folder.is_dir() else None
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
        with suppress(OSError, UserError):
            _undo_refused_launch(folder, before)
        raise
    finally:
        with suppress(OSError):
            (folder / _LAUNCH).unlink()
        lock.release()


def _undo_refused_launch(folder: Path, before: set[Path] | None) -> None:
    """Keep the corrected command from inheriting the mistake. Logs and results always stay."""
    bookkeeping = {folder / name for name in (CONFIG_FILE, RECORD, _LOCK, _LAUNCH)}
    added = set(folder.iterdir()) - (before or set())
    if added <= bookkeeping:
        for path in added - {folder / _LOCK} if before is not None else added:
            path.unlink()
        if before is None:
            folder.rmdir()
    for run in {folder, whole_run(folder)}:
        if not has_progress(run):
            _update_record(run, stepped=False)

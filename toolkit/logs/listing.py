"""`steadyloop runs`: where each run under a folder stands."""

import json
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from tabulate import tabulate

from toolkit.checkpoint import run_folder
from toolkit.checkpoint.discovery import best_record, checkpoints_in_run, step_of
from toolkit.config import settings
from toolkit.config.loading import CONFIG_FILE
from toolkit.errors import UserError, require
from toolkit.logs.provenance import describe_launches

_DEEPEST = 4
_TAIL_BYTES = 1 << 16


def describe_runs(root: Path) -> str:
    """Return a table of the runs under `root`. For a run, add what made it."""
    require(root.is_dir(), f"{root} is not a folder; name the one that holds your runs")
    rows = [status_row(folder) for folder in runs_under(root)]
    if not rows:
        return f"there are no runs in {root}"
    table = tabulate(rows, ["run", "recipe", "step", "best", "state"], disable_numparse=True)
    if not (root / run_folder.RECORD).is_file() or not rows[0][1]:
        return table
    parent = run_folder.record_of(root).get("parent")
    return "\n".join(
        filter(None, [table, parent and f"a branch of {parent}", describe_launches(root)])
    )


def runs_under(root: Path) -> Iterator[Path]:
    seen = set()
    for name, folders, names in os.walk(root, followlinks=True):
        folder = Path(name)
        is_run = run_folder.RECORD in names
        is_deep = len(folder.relative_to(root).parts) >= _DEEPEST
        folders[:] = (
            [] if is_run or is_deep else sorted(child for child in folders if child[0] != ".")
        )
        if is_run and folder.resolve() not in seen:
            seen.add(folder.resolve())
            yield folder


def status_row(folder: Path) -> list[str]:
    """Return a run's folder, recipe, step, best score and state."""
    try:
        recipe = run_folder.recipe_of(folder)
        require(recipe, "it is not a Steadyloop run")
        is_running = run_folder.is_in_use(folder)
        state = "finished" if run_folder.is_finished(folder) else "stopped"
        progress = _progress(folder, is_running)
        return [
            str(folder),
            str(recipe),
            progress,
            _best(folder),
            "running" if is_running else state,
        ]
    except UserError as error:
        return [str(folder), "", "", "", f"unreadable: {error}"]


def _progress(folder: Path, is_running: bool) -> str:
    """Describe a run's step.

    A stopped run is at its newest checkpoint, from where it would go on.
    """
    saved = checkpoints_in_run(folder)
    for stage in [] if saved else sorted(folder.glob("stages/*")):
        if run_folder.recipe_of(stage) and not run_folder.is_finished(stage):
            return f"{_progress(stage, is_running)} of stage {stage.name}"
    step = step_of(saved[-1]) if saved else 0
    step = max(step, _last_logged(folder)) if is_running else step
    steps = settings.parse_value(
        int, settings.read_yaml(folder / CONFIG_FILE).get("steps"), "steps"
    )
    return f"{step:,}/{steps:,}"


def _last_logged(folder: Path) -> int:
    try:
        with (folder / run_folder.METRICS).open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            (line,) = deque((line for line in file if line.endswith(b"\n")), 1)
        return json.loads(line)["step"]
    except (OSError, ValueError):
        return 0


def _best(folder: Path) -> str:
    best = best_record(folder / "checkpoints")
    return "{metric} {value:.4g} at {step:,}".format(**best) if best else ""

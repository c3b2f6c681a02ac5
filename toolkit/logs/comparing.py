"""`steadyloop compare`: the settings in which runs differ, beside their scores and curves."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tabulate import tabulate

from toolkit import files
from toolkit.checkpoint import migrations, run_folder
from toolkit.checkpoint.results import read_results
from toolkit.config import settings
from toolkit.config.loading import CONFIG_FILE
from toolkit.errors import UserError, require
from toolkit.logs.listing import runs_under, status_row

Curves = dict[str, tuple[list[int], list[float]]]
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_MOST_COLUMNS, _MOST_PANELS, _PANELS_PER_ROW = 10, 12, 3
_NOT_SCORES = ("training_steps", "num_tasks_evaled")


def compare_runs(folders: Sequence[Path], plot: Path) -> str:
    """Plot some runs' curves, and return a table of their differing settings and their scores.

    Args:
        folders: Runs, or folders of runs.
        plot: The image to write, if any run has logged a value.
    """
    require(
        plot.suffix.lower() in _PLOT_SUFFIXES,
        f"the plot {plot} must end in one of {', '.join(_PLOT_SUFFIXES)}",
    )
    runs = _named_runs(folders)
    table = _table(runs)
    curves = {name: _curves(folder) for name, folder in runs.items()}
    if not any(curves.values()):
        return f"{table}\n\nno run has logged a value yet, so there is no plot"
    _plot(curves, plot)
    return f"{table}\n\ncurves: {plot}"


def _named_runs(folders: Sequence[Path]) -> dict[str, Path]:
    """Name each run by as much of its path as tells it from the others."""
    runs: list[Path] = []
    for folder in folders:
        require(folder.is_dir(), f"{folder} is not a folder; name a run, or a folder of runs")
        found = [run.resolve() for run in runs_under(folder) if run_folder.recipe_of(run)]
        require(found, f"there are no runs in {folder}")
        runs += found
    shared = os.path.commonpath([run.parent for run in runs])
    return {str(run.relative_to(shared)): run for run in runs}


def _table(runs: dict[str, Path]) -> str:
    configs = [_settings(folder) for folder in runs.values()]
    keys = dict.fromkeys(key for config in configs for key in config)
    differing = [key for key in keys if len({config.get(key) for config in configs}) > 1]
    rows = []
    for (name, folder), config in zip(runs.items(), configs, strict=True):
        _, _, step, best, state = status_row(folder)
        changed = {key: config.get(key, "") for key in differing}
        progress = {"at step": step, "state": state, "best validation": best}
        rows.append({"run": name, **changed, **progress, **_test_scores(folder)})
    headers = list(dict.fromkeys(key for row in rows for key in row))
    cells = [headers, *([row.get(header, "") for header in headers] for row in rows)]
    if len(headers) > max(_MOST_COLUMNS, len(rows)):
        cells = list(map(list, zip(*cells, strict=True)))
    return tabulate(cells, "firstrow", disable_numparse=True)


def _settings(folder: Path) -> dict[str, str]:
    recipe = str(run_folder.recipe_of(folder))
    values = settings.flatten(migrations.settings(settings.read_yaml(folder / CONFIG_FILE), recipe))
    shown = {
        key: f"[{', '.join(map(str, value))}]" if isinstance(value, list) else str(value)
        for key, value in values
    }
    return {"recipe": recipe, **shown}


def _test_scores(folder: Path) -> dict[str, str]:
    """Return the scores of the test that ended training. Later tests may have used other data."""
    results = [result for result in read_results(folder) if result["after_training"]]
    return {
        f"test {key}": f"{value:.4g}"
        for key, value in (results[-1] if results else {}).items()
        if type(value) in (int, float) and "/" not in key and key not in _NOT_SCORES
    }


def _curves(folder: Path) -> Curves:
    curves: Curves = defaultdict(lambda: ([], []))
    path = folder / run_folder.METRICS
    for line in files.read_text(path).splitlines() if path.exists() else ():
        with suppress(json.JSONDecodeError):  # A launch may be writing its last line.
            row = migrations.log_row(json.loads(line))
            for key, value in row.items():
                if "/" in key and key != "val/num_tasks_evaled" and value is not None:
                    curves[key][0].append(row["step"])
                    curves[key][1].append(value)
    return dict(curves)


def _plot(runs: dict[str, Curves], path: Path) -> None:
    from matplotlib.figure import Figure

    keys = list(dict.fromkeys(key for curves in runs.values() for key in curves))
    # If there are too many, keep the headline values, and validation before training.
    keys = sorted(keys, key=lambda key: (key.count("/"), not key.startswith("val/")))[:_MOST_PANELS]
    columns, rows = min(len(keys), _PANELS_PER_ROW), math.ceil(len(keys) / _PANELS_PER_ROW)
    figure = Figure(figsize=(3 + 4 * columns, 3.2 * rows), layout="constrained")
    lines = {}
    for number, key in enumerate(keys, 1):
        axes = figure.add_subplot(rows, columns, number, xlabel="step")
        axes.set_title(key, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
        for index, (name, curves) in enumerate(runs.items()):
            if key in curves:
                # The colours repeat after ten. A curve of few points needs markers to be seen.
                style = {"color": f"C{index}", "linestyle": ("-", "--", ":")[index // 10 % 3]}
                marker = "." if len(curves[key][0]) < 30 else ""
                (lines[name],) = axes.plot(*curves[key], marker=marker, **style)  # type: ignore[arg-type]
    legend = figure.legend(list(lines.values()), list(lines), loc="outside right upper")
    for text in legend.get_texts():
        text.set_parse_math(False)
    try:
        with files.atomic(path) as partial:
            figure.savefig(partial, dpi=110)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}; choose another -o") from None

"""`steadyloop compare`: the settings in which runs differ, beside their scores and curves."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tabulate import tabulate

from toolkit import files
from toolkit.checkpoint import migrations, run_folder
from toolkit.checkpoint.discovery import best_record
from toolkit.checkpoint.model_card import headline_scores
from toolkit.checkpoint.results import read_results
from toolkit.config import settings
from toolkit.config.loading import CONFIG_FILE
from toolkit.errors import UserError, require
from toolkit.logs.intervals import MIN_SAMPLES, mean_and_margin, paired_differences
from toolkit.logs.listing import runs_under, status_row

Curves = dict[str, dict[int, float]]
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_MOST_COLUMNS, _MOST_PANELS, _PANELS_PER_ROW = 10, 12, 3
# Runs that differ only in these are repeats of one experiment.
_REPEAT_KEYS = ("seed", "threads", "workers", "cache_dir", "max_hours")


@dataclass
class _Run:
    name: str
    folder: Path
    settings: dict[str, str]
    curves: Curves
    result: dict[str, Any]
    """The evaluation that ended training, if any. Later ones may have used other data."""

    @property
    def scores(self) -> dict[str, float]:
        """The final scores by split, or else the best validation, or else the last losses."""
        if result := self.result:
            return {f"{result['split']} {key}": one for key, one in headline_scores(result).items()}
        if best := best_record(self.folder / "checkpoints"):
            return {f"validation {best['metric']}": best["value"]}
        keys = [key for key in self.curves if key.startswith("val/")]
        keys = keys or [key for key in self.curves if key == "train/loss"]
        keys = keys or [key for key in self.curves if key != "train/lr"]
        return {f"last {key}": self.curves[key][max(self.curves[key])] for key in keys}


def compare_runs(folders: Sequence[Path], plot: Path, *, overwrite: bool = False) -> str:
    """Plot some runs' curves, and return tables of their differing settings and their scores.

    Args:
        folders: Runs, or folders of runs.
        plot: The image to write, if any run has logged a value.
        overwrite: Replace `plot`.
    """
    require(
        plot.suffix.lower() in _PLOT_SUFFIXES,
        f"the plot {plot} must end in one of {', '.join(_PLOT_SUFFIXES)}",
    )
    files.require_replaceable(plot, overwrite)
    runs = [_read(name, folder) for name, folder in _named_runs(folders).items()]
    groups = _grouped_by_seed(runs)
    parts = [
        _table_of_runs(runs),
        _table_of_seeds(groups),
        _paired(*runs) if len(runs) == 2 else "",
    ]
    if any(run.curves for run in runs):
        _plot({name: [run.curves for run in group] for name, group in groups.items()}, plot)
        parts.append(f"curves: {plot}")
    else:
        parts.append("no run has logged a value yet, so there is no plot")
    return "\n\n".join(filter(None, parts))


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


def _read(name: str, folder: Path) -> _Run:
    # A run that trains on has outgrown its earlier result.
    results = read_results(folder) if run_folder.is_finished(folder) else []
    final = [result for result in results if result["after_training"]]
    return _Run(name, folder, _settings(folder), _curves(folder), final[-1] if final else {})


def _settings(folder: Path) -> dict[str, str]:
    recipe = str(run_folder.recipe_of(folder))
    values = settings.flatten(migrations.settings(settings.read_yaml(folder / CONFIG_FILE), recipe))
    shown = {
        key: f"[{', '.join(map(str, value))}]" if isinstance(value, list) else str(value)
        for key, value in values
    }
    return {"recipe": recipe, **shown}


def _curves(folder: Path) -> Curves:
    curves: Curves = defaultdict(dict)
    path = folder / run_folder.METRICS
    for line in files.read_text(path).splitlines() if path.exists() else ():
        with suppress(json.JSONDecodeError):  # A launch may be writing its last line.
            row = migrations.log_row(json.loads(line))
            for key, value in row.items():
                if "/" in key and key != "val/num_tasks_evaled" and value is not None:
                    curves[key][row["step"]] = value
    return dict(curves)


def _differing(runs: Sequence[_Run]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return [key for key in keys if len({run.settings.get(key) for run in runs}) > 1]


def _grouped_by_seed(runs: Sequence[_Run]) -> dict[str, list[_Run]]:
    """Group the finished runs that repeat one experiment on other seeds. Others stand alone."""
    keys = [key for key in _differing(runs) if key not in _REPEAT_KEYS]
    repeats: dict[str, dict[str, _Run]] = defaultdict(dict)
    for run in runs:
        if run_folder.is_finished(run.folder):
            name = ", ".join(f"{key}={run.settings[key]}" for key in keys if key in run.settings)
            # A second run of the same seed is no further evidence.
            repeats[name or "all"].setdefault(run.settings["seed"], run)
    groups = {
        f"{name} ({len(seeds)} seeds)": [*seeds.values()]
        for name, seeds in repeats.items()
        if len(seeds) > 1
    }
    grouped = {run.name for group in groups.values() for run in group}
    return groups | {run.name: [run] for run in runs if run.name not in grouped}


def _table_of_runs(runs: Sequence[_Run]) -> str:
    rows, differing = [], _differing(runs)
    for run in runs:
        _, _, step, best, state = status_row(run.folder)
        changed = {key: run.settings.get(key, "") for key in differing}
        progress = {"at step": step, "state": state, "best validation": best}
        scores = {key: f"{value:.4g}" for key, value in run.scores.items()}
        rows.append({"run": run.name, **changed, **progress, **scores})
    return _table(rows)


def _table_of_seeds(groups: Mapping[str, Sequence[_Run]]) -> str:
    rows = []
    for name, group in groups.items():
        if len(group) > 1:
            scores = [run.scores for run in group]
            means = {key: mean_and_margin([one[key] for one in scores]) for key in _shared(scores)}
            rows.append(
                {"settings": name}
                | {key: "{:.4g} ± {:.2g}".format(*pair) for key, pair in means.items()}
            )
    return f"means over seeds, with 95% intervals:\n{_table(rows)}" if rows else ""


def _paired(first: _Run, second: _Run) -> str:
    if not (first.result.get("tasks") and second.result.get("tasks")):
        return ""
    if _samples(first) != _samples(second):
        return "the runs were scored on different samples, so there is no paired interval"
    differences, split = paired_differences(first.result, second.result), first.result["split"]
    if not differences:
        return f"a paired interval needs a score that is a mean over {MIN_SAMPLES} samples or more"
    rows = [
        {
            "score": f"{split} {key}",
            "difference": f"{mean:+.4g}",
            "95% interval": f"{low:+.3g} to {high:+.3g}",
        }
        for key, (mean, low, high) in differences.items()
    ]
    return (
        f"{second.name} minus {first.name}, on the same {len(first.result['tasks']):,} samples:\n"
        f"{_table(rows)}\nThis leaves out the seed's share; --sweep seed=0,1,2 measures that."
    )


def _samples(run: _Run) -> tuple[Any, ...]:
    """Return what is equal for two runs that were scored on the same samples."""
    fingerprints, result = run_folder.record_of(run.folder).get("data", {}), run.result
    key = "test_data" if result["split"] == "test" else "val_data"
    data = fingerprints.get(key) or result["data"]
    names = [(task.get("name"), task.get("task_info")) for task in result["tasks"]]
    return result["split"], data, names


def _shared(mappings: Sequence[Mapping[Any, Any]]) -> list[Any]:
    """List the keys that all of `mappings` have."""
    return [key for key in mappings[0] if all(key in other for other in mappings)]


def _table(rows: Sequence[Mapping[str, str]]) -> str:
    headers = list(dict.fromkeys(key for row in rows for key in row))
    cells = [headers, *([row.get(header, "") for header in headers] for row in rows)]
    if len(headers) > max(_MOST_COLUMNS, len(rows)):
        cells = list(map(list, zip(*cells, strict=True)))
    return tabulate(cells, "firstrow", disable_numparse=True)


def _plot(groups: Mapping[str, Sequence[Curves]], path: Path) -> None:
    """Draw a line for each group of runs. That of several is their mean, in its interval."""
    from matplotlib.figure import Figure

    keys = list(dict.fromkeys(key for group in groups.values() for key in group[0]))
    # If there are too many, keep the headline values, and validation before training.
    keys = sorted(keys, key=lambda key: (key.count("/"), not key.startswith("val/")))[:_MOST_PANELS]
    columns, rows = min(len(keys), _PANELS_PER_ROW), math.ceil(len(keys) / _PANELS_PER_ROW)
    figure = Figure(figsize=(3 + 4 * columns, 3.2 * rows), layout="constrained")
    lines = {}
    for number, key in enumerate(keys, 1):
        axes = figure.add_subplot(rows, columns, number, xlabel="step")
        axes.set_title(key, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
        for index, (name, group) in enumerate(groups.items()):
            curves = [one.get(key, {}) for one in group]
            if not (steps := _shared(curves)):
                continue
            values = [[curve[step] for step in steps] for curve in curves]
            mean, margin = mean_and_margin(values) if len(group) > 1 else (values[0], None)
            # The colours repeat after ten. A curve of few points needs markers to be seen.
            dashes, marker = ("-", "--", ":")[index // 10 % 3], "." * (len(steps) < 30)
            (lines[name],) = axes.plot(steps, mean, marker + dashes, color=f"C{index}")
            if margin is not None:
                axes.fill_between(
                    steps, mean - margin, mean + margin, color=f"C{index}", alpha=0.2, lw=0
                )
    legend = figure.legend(list(lines.values()), list(lines), loc="outside right upper")
    for text in legend.get_texts():
        text.set_parse_math(False)
    try:
        with files.atomic(path) as partial:
            figure.savefig(partial, dpi=110)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}; choose another -o") from None

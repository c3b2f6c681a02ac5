"""What a test leaves besides its scores: pictures, plots, and the servers' result files."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from recipes.tracking import metrics
from recipes.tracking.config import Protocol
from recipes.tracking.data.annotations import box_line
from recipes.tracking.evaluation import Attempt
from toolkit import Run, files, logger
from toolkit.checkpoint import read_results
from toolkit.data import contact_sheet

_PLOTS = {
    "success": ("Success", "overlap threshold", "success_auc"),
    "precision": ("Precision", "centre error, pixels", "precision"),
    "normalised_precision": ("Normalised precision", "centre error, sizes", "normalised_precision"),
}


def show_tracks(run: Run, name: str, attempts: Sequence[Attempt]) -> None:
    if shown := [one for one in attempts if one.thumbnails]:
        rows, captions = [one.thumbnails for one in shown], [one.name for one in shown]
        run.log_image(name, contact_sheet(rows, captions=captions))


def write_test_files(run: Run, attempts: Sequence[Attempt]) -> None:
    """Call before `run.record_test`: the files are numbered like its entry in `results.json`."""
    if not run.accelerator.is_main_process:
        return
    number = len(read_results(run.folder)) + 1
    show_tracks(run, f"test-{number}/tracks", attempts)
    if scores := [one.scores for one in attempts if one.scores]:
        run.log_image(f"test-{number}/curves", plot_curves(scores, run.config.protocol))
    folder = run.folder / "submissions" / f"test-{number}"
    write_submissions(folder, attempts)
    logger.info(f"plots are in {run.folder / 'samples'}, and result zips in {folder}")


def plot_curves(scores: Sequence[metrics.Scores], protocol: Protocol) -> np.ndarray:
    """The overall curves, over each sequence's in grey."""
    overall = metrics.combine(scores, protocol)
    values, levels = metrics.summarise(overall, protocol), metrics.thresholds(protocol)
    figure = Figure(figsize=(12, 4), layout="constrained")
    for column, (name, (title, label, key)) in enumerate(_PLOTS.items(), start=1):
        axes = figure.add_subplot(1, len(_PLOTS), column, xlabel=label, ylabel="share of frames")
        axes.plot(levels[name], np.transpose([one.curves[name] for one in scores]), color="0.85")
        axes.plot(levels[name], overall.curves[name], linewidth=2.5)
        axes.set(title=f"{title} ({protocol}): {values[key]:.3f}", ylim=(0, 1.01), xmargin=0)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]


def write_submissions(folder: Path, attempts: Sequence[Attempt]) -> None:
    """The zips that the GOT-10k and TrackingNet servers take."""
    names = [one.name.rpartition("/")[2] for one in attempts]
    if len(set(names)) < len(names):
        names = [f"{number}-{name}" for number, name in enumerate(names)]
    got10k, trackingnet = {}, {}
    for name, one in zip(names, attempts, strict=True):
        lines = "".join(map(box_line, one.boxes))
        got10k[f"{name}/{name}_001.txt"] = trackingnet[f"{name}.txt"] = lines
        got10k[f"{name}/{name}_time.txt"] = "".join(f"{value:.8f}\n" for value in one.seconds)
    _write_zip(folder / "got10k.zip", got10k)
    _write_zip(folder / "trackingnet.zip", trackingnet)


def _write_zip(path: Path, texts: Mapping[str, str]) -> None:
    with (
        files.atomic(path) as partial,
        zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as zipped,
    ):
        for name, text in texts.items():
            zipped.writestr(name, text)

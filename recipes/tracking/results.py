"""The files of a test: its plots, and its submissions to the benchmarks' servers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

from recipes.tracking import visualization
from recipes.tracking.data.annotations import box_line
from recipes.tracking.evaluation import ClipResult, log_tracks
from toolkit import Run, files, logger
from toolkit.checkpoint import read_results


def write_test_files(run: Run, results: Sequence[ClipResult]) -> None:
    """Call before `run.record_test`: the files are numbered like its entry in `results.json`."""
    if not run.accelerator.is_main_process:
        return
    test = f"test-{len(read_results(run.folder)) + 1}"
    log_tracks(run, f"{test}/tracks", results)
    if scores := [clip.scores for clip in results if clip.scores]:
        run.log_image(f"{test}/curves", visualization.plot_curves(scores, run.config.protocol))
    folder = run.folder / "submissions" / test
    write_submissions(folder, results)
    logger.info(f"plots are in {run.folder / 'samples'}, and result zips in {folder}")


def write_submissions(folder: Path, results: Sequence[ClipResult]) -> None:
    """Write the zips that the GOT-10k and TrackingNet evaluation servers take."""
    names = [clip.name.rpartition("/")[2] for clip in results]
    if len(set(names)) < len(names):
        names = [f"{number}-{name}" for number, name in enumerate(names)]
    with _new_zip(folder / "got10k.zip") as got10k, _new_zip(folder / "trackingnet.zip") as net:
        for name, clip in zip(names, results, strict=True):
            lines = "".join(map(box_line, clip.boxes))
            net.writestr(f"{name}.txt", lines)
            got10k.writestr(f"{name}/{name}_001.txt", lines)
            got10k.writestr(f"{name}/{name}_time.txt", "".join(f"{t:.8f}\n" for t in clip.seconds))


@contextmanager
def _new_zip(path: Path) -> Iterator[ZipFile]:
    with files.atomic(path) as partial, ZipFile(partial, "w", ZIP_DEFLATED) as archive:
        yield archive

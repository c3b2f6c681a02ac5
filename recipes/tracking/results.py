"""Result files: those of `steadyloop track`, and a test's plots and benchmark submissions."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import av
import numpy as np
from tqdm import tqdm

from recipes.tracking import visualization
from recipes.tracking.data.annotations import box_line
from recipes.tracking.data.frames import Frames, first_frame
from recipes.tracking.evaluation import ClipResult, log_tracks
from recipes.tracking.geometry import Size, crops
from recipes.tracking.inference import Sighting, Tracker
from toolkit import Run, SkipSample, UserError, files, logger, require
from toolkit.checkpoint import read_results

_FILE_NAMES = ("boxes.txt", "confidences.csv", "tracked.mp4")


def check_output_folder(out: Path, video: Path, overwrite: bool) -> None:
    """Refuse to replace the input, or earlier results unless `overwrite` is set."""
    require(not out.is_file(), f"--out {out} is a file; name a folder")
    require(out.resolve() != video.resolve(), f"{out} is the input; choose another --out")
    for path in (out / name for name in _FILE_NAMES):
        require(path.resolve() != video.resolve(), f"{path} is the input; choose another --out")
        require(overwrite or not path.exists(), f"{path} exists; add --overwrite to replace it")


def track_to_folder(tracker: Tracker, frames: Frames, box: np.ndarray, out: Path) -> None:
    """Track from `box`, writing boxes, confidences and an annotated video frame by frame."""
    first = first_frame(frames, "the video")
    sightings = itertools.chain([(first, tracker.init(first, box))], _track_rest(tracker, frames))
    size, count, lost = crops.size_of(first), 0, 0
    try:
        with ExitStack() as stack:
            *tables, video = (stack.enter_context(files.atomic(out / name)) for name in _FILE_NAMES)
            boxes, confidences = (stack.enter_context(path.open("w")) for path in tables)
            write_frame = stack.enter_context(_video_writer(video, size, frames.rate))
            confidences.write("frame,confidence,lost\n")
            for frame, sighting in tqdm(sightings, unit="frame", disable=None):
                count, lost = count + 1, lost + sighting.lost
                boxes.write(box_line(sighting.box))
                confidences.write(f"{count},{sighting.confidence:.4f},{sighting.lost:d}\n")
                write_frame(visualization.draw_sighting(frame, sighting))
    except (OSError, av.FFmpegError) as error:
        raise UserError(f"cannot write to {out}: {error.strerror}") from None
    logger.info(f"tracked {count} frames, {lost} of them flagged as lost")
    logger.info(f"wrote {', '.join(_FILE_NAMES)} in {out}")


def _track_rest(tracker: Tracker, frames: Frames) -> Iterator[tuple[np.ndarray, Sighting]]:
    """Each frame after the first with its sighting, up to the first damaged frame."""
    try:
        for frame in itertools.islice(frames, 1, None):
            yield frame, tracker.update(frame)
    except SkipSample as reason:
        logger.warning(f"{reason}; the results end there")


@contextmanager
def _video_writer(path: Path, size: Size, fps: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends a frame to an H.264 file that any browser can stream."""
    with av.open(str(path.absolute()), "w", options={"movflags": "faststart"}) as container:
        options = {"preset": "veryfast", "crf": "20"}
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), options)
        # 4:2:0 chroma subsampling needs even sides.
        stream.width, stream.height = (side + side % 2 for side in size)
        stream.pix_fmt = "yuv420p"
        yield lambda frame: container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())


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

"""Tracking a video into a folder of results, a frame at a time."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from tqdm import tqdm

from recipes.tracking import crops, drawing
from recipes.tracking.boxes import Size
from recipes.tracking.data.annotations import box_line
from recipes.tracking.data.frames import Frames
from recipes.tracking.online import Sighting, Tracker
from toolkit import SkipSample, UserError, files, logger, require

_NAMES = ("boxes.txt", "confidences.csv", "tracked.mp4")


def check_free(out: Path, video: Path, overwrite: bool) -> None:
    require(not out.is_file(), f"--out {out} is a file; name a folder")
    require(out.resolve() != video.resolve(), f"{out} is the input; choose another --out")
    for path in (out / name for name in _NAMES):
        require(path.resolve() != video.resolve(), f"{path} is the input; choose another --out")
        require(overwrite or not path.exists(), f"{path} exists; add --overwrite to replace it")


def track_to_folder(tracker: Tracker, frames: Frames, box: np.ndarray, out: Path) -> None:
    rest = iter(frames)
    first = next(rest, None)
    if first is None:
        raise UserError("the video has no frame that can be read")
    sightings = itertools.chain([(first, tracker.init(first, box))], _follow(tracker, rest))
    count = lost = 0
    try:
        with ExitStack() as stack:
            paths = [stack.enter_context(files.atomic(out / name)) for name in _NAMES]
            boxes, confidences = (stack.enter_context(path.open("w")) for path in paths[:2])
            show = stack.enter_context(_h264(paths[2], crops.size_of(first), frames.rate))
            confidences.write("frame,confidence,lost\n")
            for frame, sighting in tqdm(sightings, unit="frame", disable=None):
                count, lost = count + 1, lost + sighting.lost
                boxes.write(box_line(sighting.box))
                confidences.write(f"{count},{sighting.confidence:.4f},{sighting.lost:d}\n")
                show(drawing.with_sighting(frame, sighting))
    except (OSError, av.FFmpegError) as error:
        raise UserError(f"cannot write to {out}: {error.strerror}") from None
    logger.info(f"tracked {count} frames, {lost} of them flagged as lost")
    logger.info(f"wrote {', '.join(_NAMES)} in {out}")


def _follow(
    tracker: Tracker, frames: Iterator[np.ndarray]
) -> Iterator[tuple[np.ndarray, Sighting]]:
    try:
        for frame in frames:
            yield frame, tracker.update(frame)
    except SkipSample as reason:
        logger.warning(f"{reason}; the results end there")


@contextmanager
def _h264(path: Path, size: Size, rate: float) -> Iterator[Callable[[np.ndarray], None]]:
    """What every browser plays: H.264 in 4:2:0, which needs even sides, with the index first."""
    with av.open(str(path.absolute()), "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream(
            "libx264", Fraction(rate).limit_denominator(1001), {"preset": "veryfast", "crf": "20"}
        )
        stream.width, stream.height = (side + side % 2 for side in size)
        stream.pix_fmt = "yuv420p"
        yield lambda frame: container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())

"""Tracking a whole video into a folder of results: the work of `steadyloop track`."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import av
import numpy as np

from recipes.tracking import crops, visualization
from recipes.tracking.boxes import Size
from recipes.tracking.data.annotations import NO_BOX, box_line
from recipes.tracking.data.frames import TRACKED_VIDEO, Frames, open_video
from recipes.tracking.inference import MAX_TARGETS, Box, Sighting, Tracker
from toolkit import UserError, files, logger, require

# MOTChallenge counts pixels from 1.
_MOT_ORIGIN = np.array([1, 1, 0, 0])
_TARGET_IDS = ["", *(f"-{number + 1}" for number in range(MAX_TARGETS))]


def track_video(
    tracker: Tracker,
    video: str | Path | Frames,
    boxes: Sequence[Box] | np.ndarray,
    out: str | Path,
    *,
    start: int = 1,
    overwrite: bool = False,
    on_frame: Callable[[int, list[Sighting]], object] | None = None,
) -> list[Path]:
    """Track targets to the end of a video, and return the paths of the files written.

    The files appear only once all are complete.

    Args:
        tracker: A tracker from `Tracker.load`.
        video: A video file, a folder of frames, or what `open_video` returned.
        boxes: Each target's x, y, width and height in frame `start`.
        out: The folder for the boxes, the confidences, `mot.txt` and `tracked.mp4`.
        start: The first frame to track in, counted from 1.
        overwrite: Replace earlier results. The input is never replaced.
        on_frame: A function that gets each frame's number and sightings. It cancels by raising.

    Example:
        >>> track_video(Tracker.load("model"), "match.mp4", [(120, 80, 40, 90)], "tracked")
    """
    out = files.user_path(out)
    video = video if isinstance(video, Frames) else open_video(video)
    check_request(video, len(boxes), out, start, overwrite)
    frames = video.starting_at(start - 1)
    first = next(frames)
    later = ((frame, tracker.update_all(frame)) for frame in frames)
    tracked = chain([(first, tracker.init_all(first, boxes))], later)
    paths, lost = [out / name for name in _file_names(len(boxes))], np.zeros(len(boxes), int)
    replaces = (out / "mot.txt").exists()
    try:
        with ExitStack() as stack:
            # These are entered first, so that every file is closed before any takes its place.
            *tables, movie = [stack.enter_context(files.atomic(path)) for path in paths]
            write_rows = stack.enter_context(_table_writer(tables, start))
            write_frame = stack.enter_context(_video_writer(movie, crops.size_of(first), video))
            for number, (frame, sightings) in enumerate(tracked, start):
                write_rows(number, sightings)
                write_frame(visualization.draw_sightings(frame, sightings))
                lost += [sighting.lost for sighting in sightings]
                if on_frame:
                    on_frame(number, sightings)
    except (OSError, av.FFmpegError) as error:
        raise UserError(f"cannot write to {out}: {error.strerror}") from None
    flagged = " and ".join(map(str, lost))
    logger.info(f"tracked {number - start + 1} frames, {flagged} of them flagged as lost")
    logger.info(f"wrote {', '.join(path.name for path in paths)} in {out}")
    # An earlier result for another number of targets would pass for a part of this one.
    for confidences in set(out.glob("confidences*.csv")) - set(paths) if replaces else ():
        if (target := confidences.stem.removeprefix("confidences")) in _TARGET_IDS:
            confidences.unlink()
            (out / f"boxes{target}.txt").unlink(missing_ok=True)
    return paths


def check_request(video: Frames, targets: int, out: Path, start: int, overwrite: bool) -> None:
    """Refuse a start outside the video, and replacing the input or, unasked, earlier results."""
    require(1 <= start <= len(video), f"--start must be from 1 to {len(video)}, not {start}")
    for folder in (out, *out.parents):
        is_in_the_way = os.path.lexists(folder) and not folder.is_dir()
        kind = "a file" if folder.exists() else "a link that leads nowhere"
        require(not is_in_the_way, f"--out {folder} is {kind}; name a folder")
    paths = [out / name for name in _file_names(targets)]
    for path in (out, *paths):
        is_input = path.exists() and any(
            map(path.samefile, (video.path, video.folder or video.path))
        )
        require(not is_input, f"{path} is the input; choose another --out")
    for path in paths:
        require(not path.is_dir(), f"{path} is a folder; choose another --out")
        files.require_replaceable(path, overwrite)


def _file_names(targets: int) -> list[str]:
    ids = [""] if targets == 1 else [f"-{number + 1}" for number in range(targets)]
    tables = [name for id_ in ids for name in (f"boxes{id_}.txt", f"confidences{id_}.csv")]
    return [*tables, "mot.txt", TRACKED_VIDEO]


@contextmanager
def _table_writer(paths: list[Path], start: int) -> Iterator[Callable[[int, list[Sighting]], None]]:
    """Yield a function that appends a frame's rows to the text files, ordered as `_file_names`."""
    with ExitStack() as stack:
        *tables, mot = [stack.enter_context(path.open("w")) for path in paths]
        targets = list(zip(tables[::2], tables[1::2], strict=True))
        for boxes, confidences in targets:
            boxes.write(box_line(NO_BOX) * (start - 1))  # Line N must be frame N.
            confidences.write("frame,confidence,lost\n")

        def write(number: int, sightings: list[Sighting]) -> None:
            for index, sighting in enumerate(sightings):
                boxes, confidences = targets[index]
                confidence = f"{sighting.confidence:.4f}"
                boxes.write(box_line(sighting.box))
                confidences.write(f"{number},{confidence},{sighting.lost:d}\n")
                box = box_line((_MOT_ORIGIN + sighting.box).tolist()).strip()
                mot.write(f"{number},{index + 1},{box},{confidence},-1,-1,-1\n")

        yield write


@contextmanager
def _video_writer(path: Path, size: Size, source: Frames) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends a frame to an H.264 file that any browser can stream."""
    with av.open(str(path.absolute()), "w", options={"movflags": "faststart"}) as container:
        rate = Fraction(source.rate).limit_denominator(1001)
        stream: Any = container.add_stream("libx264", rate, {"preset": "veryfast", "crf": "20"})
        # 4:2:0 chroma subsampling needs even sides.
        stream.width, stream.height = (side + side % 2 for side in size)
        stream.pix_fmt = "yuv420p"
        stream.codec_context.sample_aspect_ratio = source.pixel_aspect
        yield lambda frame: container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())

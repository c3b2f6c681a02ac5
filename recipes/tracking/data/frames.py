"""Finding the frames at a path: those of a video file, or a folder of images."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from recipes.tracking.data.containers import DEFAULT_RATE
from recipes.tracking.data.video import Video, fill_gaps
from toolkit import SkipSample, UserError, files, logger, require
from toolkit.data import IMAGE_SUFFIXES, read_rgb

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv", ".flv", ".ogv"),
    *(".ts", ".mts", ".3gp"),
)
TRACKED_VIDEO = "tracked.mp4"
_FRAME_FOLDERS = ("img", "imgs", "color", "frames")


@dataclass
class ImageSequence:
    """Frames stored as one image file each. It is read as a `Video` is."""

    path: Path
    """The folder that `names` are relative to."""
    names: Sequence[str]
    folder: Path | None = None
    """The folder that was opened to find these frames."""
    rate = DEFAULT_RATE
    pixel_aspect = Fraction(1)

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[np.ndarray]:
        return self.starting_at(0)

    def __getitem__(self, number: int) -> np.ndarray:
        return read_rgb(self.path / self.names[number])

    def starting_at(self, start: int) -> Iterator[np.ndarray]:
        """Yield the frames from number `start` on. Only that one must be readable."""
        return fill_gaps(self._readable(start), self.path, start, len(self))

    def file_of(self, number: int, cache: Path) -> Path:
        return self.path / self.names[number]

    def _readable(self, start: int) -> Iterator[tuple[int, np.ndarray]]:
        yield start, self[start]
        for number in range(start + 1, len(self)):
            try:
                yield number, self[number]
            except SkipSample as reason:
                logger.warning(str(reason), extra={"all_processes": True})


Frames = ImageSequence | Video


def open_video(path: str | Path) -> Frames:
    """Open a video as a sequence of uint8 RGB frames, to iterate over or to index from 0.

    Args:
        path: A video file, a folder of frames, or a folder that holds one of these.
    """
    path = files.user_path(path)
    try:
        require(path.exists() or not path.is_symlink(), f"{path} is a link that leads nowhere")
        require(path.exists(), f"the video {path} does not exist")
        frames = frames_in(path) if path.is_dir() else Video(path)
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from None
    require(len(frames), f"{path} has no frame that can be read")
    return frames


def frames_in(folder: Path) -> Frames:
    """Open the one video in a folder, or else its images, or those of one of its sub-folders."""
    # The result of an earlier `steadyloop track` has its boxes drawn on it.
    drawn = TRACKED_VIDEO if (folder / "mot.txt").exists() else None
    if videos := [name for name in _names_in(folder, VIDEO_SUFFIXES) if name != drawn]:
        require(len(videos) == 1, f"{folder} should hold one video, but has {', '.join(videos)}")
        return Video(folder / videos[0], folder)
    inner = [path for path in sorted(folder.iterdir()) if path.is_dir()]
    usual = [path for path in inner if path.name.lower() in _FRAME_FOLDERS]
    found = [_images_in(path) for path in (folder, *(usual or inner))]
    images = max(found, key=len)
    require(len(images), f"{folder} holds no video and no frames")
    return replace(images, folder=folder)


def _images_in(folder: Path) -> ImageSequence:
    names = _names_in(folder, IMAGE_SUFFIXES)
    # Of a frame that is saved in several formats, keep the format that most frames have.
    parts = [name.rpartition(".") for name in names]
    counts = Counter(suffix.lower() for _, _, suffix in parts)
    chosen: dict[str, str] = {}
    for stem, _, suffix in parts:
        if stem not in chosen or counts[suffix.lower()] > counts[chosen[stem].lower()]:
            chosen[stem] = suffix
    kept = [f"{stem}.{suffix}" for stem, suffix in chosen.items()]
    if twins := set(names).difference(kept):
        logger.warning(
            f"{folder} has frames in more than one format; leaving out {len(twins)} files, "
            f"such as {min(twins)}"
        )
    return ImageSequence(folder, kept)


def _names_in(folder: Path, suffixes: Sequence[str]) -> list[str]:
    """List the files directly in `folder` that have these suffixes, with 9.jpg before 10.jpg."""

    def by_number(name: str) -> list[Any]:
        parts = re.split(r"([0-9]+)", name.lower())
        return [int(part) if index % 2 else part for index, part in enumerate(parts)]

    names = (path.name for path in folder.iterdir() if not path.name.startswith("."))
    return sorted((name for name in names if name.lower().endswith(tuple(suffixes))), key=by_number)

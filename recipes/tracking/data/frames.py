"""The frames of a video file or of a folder of pictures, in order or by number."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from toolkit import SkipSample, UserError, files, require
from toolkit.data import IMAGE_SUFFIXES, read_rgb

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv", ".flv", ".ogv"),
    *(".ts", ".mts", ".3gp"),
)
# By content. FFmpeg would otherwise follow a disguised playlist to other files and hosts.
_FORMATS = "mov,matroska,avi,mpeg,mpegts,mpegvideo,asf,flv,ogg,gif,h264,hevc"
_CACHE_QUALITY = 95
_DEFAULT_RATE = 30


def names_in(folder: Path, suffixes: Sequence[str]) -> list[str]:
    """A folder's own files with these suffixes, with 9.jpg before 10.jpg."""

    def by_number(name: str) -> list[Any]:
        parts = re.split(r"([0-9]+)", name.lower())
        return [int(part) if index % 2 else part for index, part in enumerate(parts)]

    names = (path.name for path in folder.iterdir() if not path.name.startswith("."))
    return sorted((name for name in names if name.lower().endswith(tuple(suffixes))), key=by_number)


@dataclass
class Pictures:
    """Frames that are files of their own."""

    folder: Path
    names: Sequence[str]
    rate = _DEFAULT_RATE

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[np.ndarray]:
        return (read_rgb(self.folder / name) for name in self.names)

    def file_of(self, number: int, cache: Path) -> Path:
        return self.folder / self.names[number]


@dataclass
class Video:
    """Frames in one file, upright. A damaged file raises `SkipSample`."""

    path: Path

    def __len__(self) -> int:
        return len(self._timestamps)

    def __iter__(self) -> Iterator[np.ndarray]:
        with self._open() as container:
            yield from map(_upright, container.decode(video=0))

    @property
    def rate(self) -> float:
        """Frames per second."""
        with self._open() as container:
            return float(container.streams.video[0].average_rate or _DEFAULT_RATE)

    def file_of(self, number: int, cache: Path) -> Path:
        """A JPEG in `cache`, decoded from the keyframe before it if need be.

        The frames on the way are kept too.
        """
        status = self.path.stat()
        key = files.digest([self.path.resolve(), status.st_size, status.st_mtime_ns])
        folder = cache / "frames" / key
        wanted = folder / f"{number}.jpg"
        if not wanted.exists():
            for passed, frame in self._leading_to(number):
                _store(frame, folder / f"{passed}.jpg")
        if not wanted.exists():
            raise SkipSample(f"{self.path} has no readable frame {number}")
        return wanted

    def _leading_to(self, number: int) -> Iterator[tuple[int, av.VideoFrame]]:
        stamps = self._timestamps
        with self._open() as container:
            # Other containers have no index, or no reliable timestamps, to seek by.
            if container.format.name.startswith(("mov", "matroska")) and None not in stamps:
                numbers = {stamp: index for index, stamp in enumerate(sorted(stamps))}
                container.seek(sorted(stamps)[number], stream=container.streams.video[0])
                frames: Any = ((numbers.get(one.pts), one) for one in container.decode(video=0))
            else:
                frames = enumerate(container.decode(video=0))
            for passed, frame in frames:
                if passed is not None:
                    yield passed, frame
                    if passed >= number:
                        return

    @cached_property
    def _timestamps(self) -> list[Any]:
        """From the packets alone, none of which is decoded."""
        with self._open() as container:
            return [one.pts for one in container.demux(video=0) if one.size and not one.is_discard]

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            options = {"format_whitelist": _FORMATS}
            with av.open(f"file:{self.path}", container_options=options) as container:
                if not container.streams.video:
                    raise SkipSample(f"{self.path} holds no video")
                # No threads, here or in converting: a forked worker that frees an inherited frame
                # would wait for them for ever.
                container.streams.video[0].thread_count = 1
                yield container
        except av.FFmpegError as error:
            raise SkipSample(f"{self.path} cannot be read as a video: {error.strerror}") from None


Frames = Pictures | Video


def open_frames(path: Path) -> Frames:
    require(path.exists(), f"the video {path} does not exist")
    return frames_in(path) if path.is_dir() else Video(path)


def frames_in(folder: Path) -> Frames:
    """The one video in a folder, or else its pictures, or those of one of its sub-folders."""
    if videos := names_in(folder, VIDEO_SUFFIXES):
        require(len(videos) == 1, f"{folder} should hold one video, but has {', '.join(videos)}")
        return Video(folder / videos[0])
    inner = [path for path in sorted(folder.iterdir()) if path.is_dir()]
    usual = [path for path in inner if path.name.lower() in ("img", "imgs", "color", "frames")]
    found = [Pictures(one, names_in(one, IMAGE_SUFFIXES)) for one in (folder, *(usual or inner))]
    pictures = max(found, key=len)
    require(len(pictures), f"{folder} holds no video and no frames")
    return pictures


def _upright(frame: av.VideoFrame) -> np.ndarray:
    pixels = frame.to_ndarray(format="rgb24", threads=1)
    return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))


def _store(frame: av.VideoFrame, path: Path) -> None:
    if path.exists():
        return
    try:
        with files.atomic(path, durable=False) as partial:
            Image.fromarray(_upright(frame)).save(partial, quality=_CACHE_QUALITY)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}; see --cache_dir") from None

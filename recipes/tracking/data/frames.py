"""The frames of a video file or of a folder of images, in order or by number."""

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
# The containers that FFmpeg may detect. Without this list, a playlist named like a video would
# make it open other files and hosts.
_FORMATS = "mov,matroska,avi,mpeg,mpegts,mpegvideo,asf,flv,ogg,gif,h264,hevc"
_CACHE_QUALITY = 95
_DEFAULT_RATE = 30


def names_in(folder: Path, suffixes: Sequence[str]) -> list[str]:
    """The files directly in `folder` with these suffixes, with 9.jpg before 10.jpg."""

    def by_number(name: str) -> list[Any]:
        parts = re.split(r"([0-9]+)", name.lower())
        return [int(part) if index % 2 else part for index, part in enumerate(parts)]

    names = (path.name for path in folder.iterdir() if not path.name.startswith("."))
    return sorted((name for name in names if name.lower().endswith(tuple(suffixes))), key=by_number)


@dataclass
class ImageSequence:
    """Frames stored as one image file each."""

    path: Path
    """Their folder."""
    names: Sequence[str]
    rate = _DEFAULT_RATE

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[np.ndarray]:
        return (read_rgb(self.path / name) for name in self.names)

    def file_of(self, number: int, cache: Path) -> Path:
        return self.path / self.names[number]


@dataclass
class Video:
    """Frames in a video file, rotated as its metadata says. A damaged file raises `SkipSample`."""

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
        """The frame as a JPEG in `cache`.

        On a miss it is decoded from the previous keyframe, and the frames between are cached too.
        """
        status = self.path.stat()
        key = files.digest([self.path.resolve(), status.st_size, status.st_mtime_ns])
        folder = cache / "frames" / key
        wanted = folder / f"{number}.jpg"
        if not wanted.exists():
            for index, frame in self._decode_up_to(number):
                _cache_frame(frame, folder / f"{index}.jpg")
        if not wanted.exists():
            raise SkipSample(f"{self.path} has no readable frame {number}")
        return wanted

    def _decode_up_to(self, number: int) -> Iterator[tuple[int, av.VideoFrame]]:
        stamps = self._timestamps
        with self._open() as container:
            # Other containers have no index, or no reliable timestamps, to seek by.
            if container.format.name.startswith(("mov", "matroska")) and None not in stamps:
                numbers = {stamp: index for index, stamp in enumerate(sorted(stamps))}
                container.seek(sorted(stamps)[number], stream=container.streams.video[0])
                decoded = container.decode(video=0)
                frames: Any = ((numbers.get(frame.pts), frame) for frame in decoded)
            else:
                frames = enumerate(container.decode(video=0))
            for index, frame in frames:
                if index is not None:
                    yield index, frame
                    if index >= number:
                        return

    @cached_property
    def _timestamps(self) -> list[Any]:
        """Each frame's timestamp, read from the packets without decoding them."""
        with self._open() as container:
            return [p.pts for p in container.demux(video=0) if p.size and not p.is_discard]

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            options = {"format_whitelist": _FORMATS}
            with av.open(f"file:{self.path}", container_options=options) as container:
                if not container.streams.video:
                    raise SkipSample(f"{self.path} holds no video")
                # One thread, here and in `_upright`. FFmpeg's threads do not survive a fork, and a
                # loader worker that freed an inherited frame would wait for them for ever.
                container.streams.video[0].thread_count = 1
                yield container
        except av.FFmpegError as error:
            raise SkipSample(f"{self.path} cannot be read as a video: {error.strerror}") from None


Frames = ImageSequence | Video


def open_frames(path: Path) -> Frames:
    require(path.exists(), f"the video {path} does not exist")
    return frames_in(path) if path.is_dir() else Video(path)


def first_frame(frames: Frames, name: str) -> np.ndarray:
    for frame in frames:
        return frame
    raise UserError(f"{name} has no frame that can be read")


def frames_in(folder: Path) -> Frames:
    """The one video in a folder, or else its images, or those of one of its sub-folders."""
    if videos := names_in(folder, VIDEO_SUFFIXES):
        require(len(videos) == 1, f"{folder} should hold one video, but has {', '.join(videos)}")
        return Video(folder / videos[0])
    inner = [path for path in sorted(folder.iterdir()) if path.is_dir()]
    usual = [path for path in inner if path.name.lower() in ("img", "imgs", "color", "frames")]
    places = [folder, *(usual or inner)]
    found = [ImageSequence(path, names_in(path, IMAGE_SUFFIXES)) for path in places]
    images = max(found, key=len)
    require(len(images), f"{folder} holds no video and no frames")
    return images


def _upright(frame: av.VideoFrame) -> np.ndarray:
    pixels = frame.to_ndarray(format="rgb24", threads=1)
    return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))


def _cache_frame(frame: av.VideoFrame, path: Path) -> None:
    if path.exists():
        return
    try:
        with files.atomic(path, durable=False) as partial:
            Image.fromarray(_upright(frame)).save(partial, quality=_CACHE_QUALITY)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}; see --cache_dir") from None

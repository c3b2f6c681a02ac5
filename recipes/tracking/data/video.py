"""The frames of a video file, in order or by number, and the cache of decoded frames."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import TypeVar

import av
import numpy as np
from PIL import Image

from recipes.tracking.data.containers import Index, decode, open_stream, read_index
from toolkit import SkipSample, UserError, files, logger

# Raise this when frames are numbered, turned or scaled differently, to renew the cached ones.
_CACHE_VERSION = 3
_MAX_NAMED = 5
Frame = TypeVar("Frame")


@dataclass
class Video:
    """A video file as a sequence of uint8 RGB frames, turned and mirrored as a player shows them.

    All have the size of the first. A damaged frame repeats the one before it. A file that is no
    video raises a `UserError`.
    """

    path: Path
    folder: Path | None = None
    """The folder that was opened to find this file."""

    def __len__(self) -> int:
        return self._index.count

    def __iter__(self) -> Iterator[np.ndarray]:
        return self.starting_at(0)

    def __getitem__(self, number: int) -> np.ndarray:
        return next(self.starting_at(range(len(self))[number]))

    @property
    def rate(self) -> float:
        """The number of frames per second."""
        return self._index.rate

    @property
    def pixel_aspect(self) -> Fraction:
        """A pixel's width over its height, when shown."""
        return self._index.pixel_aspect

    def starting_at(self, start: int) -> Iterator[np.ndarray]:
        """Yield the frames from number `start` on, counted from 0."""
        index = self._index
        if index.is_cut_short:
            logger.warning(
                f"{self.path} ends early, after {index.count} frames: the rest of the file is "
                "missing or damaged",
                extra={"all_processes": True},
            )
        # Without timestamps, a packet is not known to be a frame: it may be one field of a frame.
        count = index.count if index.timestamps else start + 1
        frames = fill_gaps(self._decode_towards(start), self.path, start, count)
        return (self._upright(frame) for frame in frames)

    def file_of(self, number: int, cache: Path) -> Path:
        """Return the frame's JPEG file in `cache`. A damaged frame raises `SkipSample`.

        On a miss it is decoded from the previous keyframe, and the frames between are cached too.
        """
        folder = cache / "frames" / cache_key(self.path)
        wanted = folder / f"{number}.jpg"
        if not wanted.exists():
            keyframe = max(self._index.keyframes_up_to(number), default=0)
            for decoded, frame in self._decode_towards(number):
                # Earlier frames are not cached, so that the cache does not depend on the seek.
                if keyframe <= decoded <= number and not (folder / f"{decoded}.jpg").exists():
                    write_cached(folder / f"{decoded}.jpg", self._upright(frame))
                if decoded >= number:
                    break
        if not wanted.exists():
            raise SkipSample(f"{self.path} has no readable frame {number + 1}")
        return wanted

    def _decode_towards(self, number: int) -> Iterator[tuple[int, av.VideoFrame]]:
        """Yield the readable frames with their numbers, from a keyframe at or before `number`."""
        index = self._index
        # A seek can land late, and a keyframe can be damaged. Then try the one before.
        for keyframe in reversed(index.keyframes_up_to(number)[1:][-2:]):
            with open_stream(self.path) as stream:
                stream.container.seek(index.timestamps[keyframe], stream=stream)
                # In an open GOP, the frames just before a keyframe need the previous one too.
                frames = (item for item in index.number(decode(stream)) if item[0] >= keyframe)
                if (first := next(frames, None)) and first[0] <= number:
                    yield from chain([first], frames)
                    return
        with open_stream(self.path) as stream:
            yield from index.number(decode(stream))

    def _upright(self, frame: av.VideoFrame) -> np.ndarray:
        width, height = self._index.stored_size
        convert = partial(frame.to_ndarray, width=width, height=height, format="rgb24", threads=1)
        try:
            pixels = convert()
        except av.FFmpegError:  # The file names a colour matrix that is reserved or unsupported.
            pixels = convert(src_colorspace="ITU709")
        return self._index.orientation.apply(pixels)

    @cached_property
    def _index(self) -> Index:
        return read_index(self.path)


def fill_gaps(
    frames: Iterable[tuple[int, Frame]], path: Path, start: int, count: int
) -> Iterator[Frame]:
    """Yield every frame from number `start` on, and warn of those that were missing.

    Args:
        frames: The readable frames with their numbers, in order. A missing frame repeats the one
            before it, or the first readable one.
        path: The video or folder, for messages.
        start: The number of the first frame to give, from 0.
        count: How many frames `path` is known to have.
    """
    missing: list[int] = []
    expected, last = start, None
    try:
        for number, frame in frames:
            for gap in range(expected, number):
                missing.append(gap)
                yield frame if last is None else last
            if number >= expected:
                expected = number + 1
                yield frame
            last = frame
        if last is None:
            raise SkipSample(f"{path} has no frame that can be read")
        for gap in range(expected, count):
            missing.append(gap)
            yield last
    finally:
        if missing:
            named = ", ".join(str(number + 1) for number in missing[:_MAX_NAMED])
            more = f" and {len(missing) - _MAX_NAMED} more" * (len(missing) > _MAX_NAMED)
            logger.warning(
                f"{path}: frame {named}{more} cannot be read; a neighbour stands in for each",
                extra={"all_processes": True},
            )


def cache_key(path: Path, *details: object) -> str:
    """Return a name for data derived from the file `path`. It changes when the file does."""
    return files.digest([_CACHE_VERSION, files.version(path), *details])


def write_cached(path: Path, pixels: np.ndarray, quality: int = 95) -> None:
    try:
        with files.atomic(path, durable=False) as temporary:
            Image.fromarray(pixels).save(temporary, quality=quality)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}; see --cache_dir") from None

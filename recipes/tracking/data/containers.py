"""Opening a video file with FFmpeg, and learning from its packets which frames it holds."""

import bisect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import dropwhile
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from toolkit import SkipSample

DEFAULT_RATE = 30
# FFmpeg may detect only these containers. Otherwise, a playlist named like a video would
# make it open other files and hosts.
_FORMATS = "mov,matroska,avi,mpeg,mpegts,mpegvideo,asf,flv,ogg,gif,h264,hevc"
_RATES = (0.01, 1000)
# These are FFmpeg's field orders "unknown" and "progressive".
_NOT_INTERLACED = (0, 1)
# A header's duration may be rounded, or count the last frame differently.
_DURATION_SLACK_FRAMES = 2.5
_MAX_REORDERED_FRAMES = 32


class Orientation(NamedTuple):
    """One of the eight ways to turn and mirror a frame."""

    transposed: bool = False
    x_step: int = 1
    y_step: int = 1

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        pixels = pixels.swapaxes(0, 1) if self.transposed else pixels
        return np.ascontiguousarray(pixels[:: self.y_step, :: self.x_step])


class _Packet(NamedTuple):
    timestamp: Any
    is_keyframe: bool


@dataclass
class Index:
    """The index of a video. Its frames are numbered from 0, in the order of display."""

    count: int
    timestamps: list[int]
    """Each frame's timestamp. The list is empty if the file's cannot be trusted."""
    keyframes: list[int]
    """The numbers of the frames that can be sought."""
    is_cut_short: bool
    rate: float
    pixel_aspect: Fraction
    orientation: Orientation
    stored_size: tuple[int, int]
    """The first frame's width and height, before it is turned."""

    def keyframes_up_to(self, number: int) -> list[int]:
        return self.keyframes[: bisect.bisect(self.keyframes, number)]

    def number(self, frames: Iterable[Any]) -> Iterator[tuple[int, av.VideoFrame]]:
        """Number the output of `decode`, by timestamp or else by counting."""
        if not self.timestamps:
            yield from ((number, frame) for number, frame in enumerate(frames) if frame)
            return
        for frame in frames:
            if frame and frame.pts is not None:
                number = bisect.bisect(self.timestamps, frame.pts) - 1
                if number >= 0:
                    yield number, frame


@contextmanager
def open_stream(path: Path) -> Iterator[Any]:
    """Open the file's video stream. A file that has none raises `SkipSample`."""
    options = {"format_whitelist": _FORMATS}
    try:
        with av.open(f"file:{path}", container_options=options, metadata_errors="ignore") as file:
            cover = av.stream.Disposition.attached_pic
            stream = next((s for s in file.streams.video if not s.disposition & cover), None)
            if stream is None or stream.codec_context is None:
                raise SkipSample(f"{path} holds no video that can be decoded")
            # Decoding and conversion use one thread. FFmpeg's threads do not survive a fork,
            # and a loader worker that freed an inherited frame would wait for them for ever.
            stream.thread_count = 1
            yield stream
    except av.FFmpegError as error:
        raise SkipSample(f"{path} cannot be read as a video: {error.strerror}") from None


def decode(stream: Any) -> Iterator[av.VideoFrame | None]:
    """Yield the frames from the next keyframe on, and None for each undecodable packet."""
    packets = (packet for packet in _packets(stream.container, stream) if packet.size)
    for packet in dropwhile(lambda packet: not packet.is_keyframe, packets):
        try:
            yield from packet.decode()
        except av.FFmpegError:
            yield None
    with suppress(av.FFmpegError):
        yield from stream.codec_context.decode(None)


def read_index(path: Path) -> Index:
    """Index a video by reading every packet and decoding one frame."""
    with open_stream(path) as stream:
        first = next(filter(None, decode(stream)), None)
        if first is None:
            raise SkipSample(f"{path} has no frame that can be read")
    with open_stream(path) as stream:
        rate = float(stream.average_rate or 0)
        rate = rate if _RATES[0] <= rate <= _RATES[1] else DEFAULT_RATE
        packets, is_cut_short = _scan(stream, rate)
        is_timed = first.pts is not None and _has_true_timestamps(stream, packets)
        aspect = Fraction(stream.sample_aspect_ratio or 1)
    packets = _without_lead_in(packets, first.pts if is_timed else None)
    timestamps = sorted(packet.timestamp for packet in packets) if is_timed else []
    sought = [packet.timestamp for packet in packets if packet.is_keyframe and is_timed]
    keyframes = sorted(bisect.bisect_left(timestamps, timestamp) for timestamp in sought)
    orientation = _orientation(first)
    aspect = 1 / aspect if orientation.transposed else aspect
    size = first.width, first.height
    return Index(len(packets), timestamps, keyframes, is_cut_short, rate, aspect, orientation, size)


def _packets(container: Any, *streams: Any) -> Iterator[Any]:
    """Yield the packets, as far as the file can be read."""
    # PyAV raises IndexError for a stream that damage makes appear in the middle of a file.
    with suppress(av.FFmpegError, IndexError):
        yield from container.demux(*streams)


def _scan(stream: Any, rate: float) -> tuple[list[_Packet], bool]:
    """Return the frames' packets in decoding order, and whether the header promised more."""
    container, packets, end = stream.container, [], 0.0
    unread = len(stream.index_entries)
    for packet in _packets(container):
        if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None:
            end = max(end, float((timestamp + (packet.duration or 0)) * packet.time_base))
        if packet.size and packet.stream.index == stream.index:
            unread -= 1
            if not packet.is_discard:
                packets.append(_Packet(packet.pts, packet.is_keyframe))
    promised = 0.0
    if container.format.name.startswith("matroska"):
        promised = (container.duration or 0) / av.time_base
    elif container.format.name == "avi":
        promised = float(stream.frames * stream.time_base)
    lacks_samples = container.format.name.startswith("mov") and unread > 0
    return packets, lacks_samples or promised - end > _DURATION_SLACK_FRAMES / rate


def _has_true_timestamps(stream: Any, packets: list[_Packet]) -> bool:
    """Tell whether each packet is one frame, stamped with the time at which it is shown."""
    name, codec = stream.container.format.name, stream.codec_context
    # A transport stream has a packet for each field of interlaced video.
    is_progressive_stream = name == "mpegts" and codec.field_order in _NOT_INTERLACED
    if not (name.startswith(("mov", "matroska", "flv")) or is_progressive_stream):
        return False
    timestamps = [packet.timestamp for packet in packets]
    if None in timestamps or len(set(timestamps)) < len(timestamps):
        return False
    reordering = np.abs(np.argsort(timestamps) - np.arange(len(timestamps))).max(initial=0)
    # A raw stream that was copied into a container is stamped in decoding order, and recordings
    # that were joined may jump back in time.
    return bool((reordering or not codec.has_b_frames) and reordering <= _MAX_REORDERED_FRAMES)


def _without_lead_in(packets: list[_Packet], first_shown: int | None) -> list[_Packet]:
    """Drop the undecodable packets at the start of a clip that was cut between keyframes."""
    from_keyframe = list(dropwhile(lambda packet: not packet.is_keyframe, packets))
    if first_shown is None:
        return from_keyframe or packets
    # The keyframe comes first if it is damaged, and the decoded frame if an edit list hides it.
    start = min([first_shown, *(packet.timestamp for packet in from_keyframe[:1])])
    return [packet for packet in packets if packet.timestamp >= start]


def _orientation(frame: av.VideoFrame) -> Orientation:
    """Round the display matrix, which maps (x, y) to (ax + cy, bx + dy), to quarter turns."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Orientation()
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    transposed = abs(b) > abs(a)
    x, y = (c, b) if transposed else (a, d)
    return Orientation(transposed, -1 if x < 0 else 1, -1 if y < 0 else 1)

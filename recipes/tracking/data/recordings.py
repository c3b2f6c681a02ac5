"""A collection of annotated clips, indexed in a table and read where they lie."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow

from recipes.tracking.data.clips import Clip, Recording, Track
from recipes.tracking.data.frames import Frames, ImageSequence
from recipes.tracking.data.layouts import Annotated
from recipes.tracking.data.scenes import Panned
from recipes.tracking.data.video import Video
from toolkit import files, logger, require

_HELD_OUT_SHARE, _MAX_HELD_OUT = 0.1, 50
_TRACKS_PER_BATCH = 256


@dataclass(frozen=True)
class Recordings:
    """An Arrow table with a row for each track. Loader workers share it without copying."""

    table: datasets.Dataset
    fingerprint: str
    cache: Path

    def __len__(self) -> int:
        return len(self.table)

    def clip(self, index: int, rng: np.random.Generator) -> Recording:
        row = self.table[index]
        boxes = np.frombuffer(row["boxes"]).reshape(-1, 4)
        absent = np.frombuffer(row["absent"], bool)
        track = Track(row["name"], row["sequence"], tuple(row["size"]), boxes, absent)
        path = Path(os.fsdecode(row["path"]))
        if row["images"]:
            frames = ImageSequence(path, os.fsdecode(row["images"]).split("\0"))
            return Recording(track, frames, self.cache)
        return Recording(track, Video(path), self.cache)

    def validation_clip(self, index: int, rng: np.random.Generator) -> Clip:
        clip = self.clip(index, rng)
        return clip if len(clip.track.boxes) > 1 else Panned(clip, rng)

    def hold_out(self) -> tuple["Recordings", "Recordings"]:
        """A stable split into (training, validation), by sequence."""
        sequences = self.table["sequence"][:]
        distinct = list(dict.fromkeys(sequences))
        _, chosen = files.hold_out(distinct, _HELD_OUT_SHARE, _MAX_HELD_OUT)
        held = {distinct[index] for index in chosen}
        is_held = np.array([sequence in held for sequence in sequences])
        return self._select(np.flatnonzero(~is_held)), self._select(np.flatnonzero(is_held))

    def _select(self, indices: np.ndarray) -> "Recordings":
        table = self.table.select(indices, keep_in_memory=True)
        return Recordings(table, files.digest([self.fingerprint, *indices]), self.cache)


def index_recordings(found: Iterable[Annotated], source: str, cache: Path) -> Recordings | None:
    """Count and report what `source` holds, and leave out tracks that cannot be used."""
    rows: list[dict[str, Any]] = []
    batches, identities, frame_count = [], [], 0
    unusable_counts: Counter[str] = Counter()
    for track, frames in found:
        is_first_box_only = np.isnan(track.boxes[1:]).all() and len(track.usable)
        unusable = len(track.boxes) - len(track.usable) - track.absent.sum()
        if unusable and not is_first_box_only:
            unusable_counts[track.name] = unusable
        if len(track.usable):
            rows.append(_row(track, frames))
            identities.append(files.digest([track.name, rows[-1]["boxes"], *_file_sizes(frames)]))
            frame_count += len(track.usable)
        # In batches, so that a benchmark's millions of names are never held twice.
        if len(rows) == _TRACKS_PER_BATCH:
            batches.append(pyarrow.RecordBatch.from_pylist(rows))
            rows = []
    if unusable_counts:
        worst = ", ".join(f"{count} in {name}" for name, count in unusable_counts.most_common(5))
        logger.warning(
            f"{source}: leaving out {unusable_counts.total()} boxes that are empty, NaN or outside "
            f"the frame ({worst}{', ...' * (len(unusable_counts) > 5)})"
        )
    if not identities:
        require(not unusable_counts, f"{source} holds no usable box")
        return None
    logger.info(f"{source}: {len(identities):,} tracks, {frame_count:,} boxes")
    batches += [pyarrow.RecordBatch.from_pylist(rows)] if rows else []
    fingerprint = files.digest(identities)
    table = datasets.Dataset(pyarrow.Table.from_batches(batches), fingerprint=fingerprint)
    return Recordings(table, fingerprint, cache)


def _row(track: Track, frames: Frames) -> dict[str, Any]:
    return {
        "name": _printable(track.name),
        "sequence": _printable(track.sequence),
        "size": track.size,
        # Packed, so that fetching a long track's row makes no Python object for each frame.
        "boxes": track.boxes.astype(float).tobytes(),
        "absent": track.absent.tobytes(),
        "path": os.fsencode(frames.path.absolute()),
        "images": b"" if isinstance(frames, Video) else os.fsencode("\0".join(frames.names)),
    }


def _printable(name: str) -> str:
    """Arrow refuses a file name that is not UTF-8, as those from old archives can be."""
    return name.encode(errors="backslashreplace").decode()


def _file_sizes(frames: Frames) -> Sequence[int]:
    """For the fingerprint. Of an image sequence only the ends count: a benchmark has millions."""
    if isinstance(frames, Video):
        return [frames.path.stat().st_size]
    ends = [frames.path / name for name in (frames.names[0], frames.names[-1])]
    return [len(frames), *(path.stat().st_size for path in ends if path.exists())]

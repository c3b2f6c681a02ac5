"""Opening the paths in a config as the training mix and the validation clips."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow

from recipes.tracking.config import Config, Source
from recipes.tracking.data.annotations import read_coco, read_csv
from recipes.tracking.data.clips import Annotated, Clip, Recording, Track
from recipes.tracking.data.frames import VIDEO_SUFFIXES, Frames, ImageSequence
from recipes.tracking.data.layouts import Split, find_sequences
from recipes.tracking.data.scenes import Panned, PhotoClips
from recipes.tracking.data.video import Video
from toolkit import UserError, files, logger, require
from toolkit.data import IMAGE_SUFFIXES, built_in_photos, open_photos, rng_for

_HELD_OUT_SHARE, _MAX_HELD_OUT = 0.1, 50
_TRACKS_PER_BATCH = 256


@dataclass(frozen=True)
class Recordings:
    """Annotated clips, indexed in an Arrow table that loader workers share without copying."""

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
        names = os.fsdecode(row["images"])
        frames = ImageSequence(path, names.split("\0")) if names else Video(path)
        return Recording(track, frames, self.cache)

    def hold_out(self) -> tuple["Recordings", "Recordings"]:
        """Split into (training, validation) by sequence, whatever the seed."""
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
    """Index and report the usable tracks of `source`. Return None if it has no tracks."""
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
        # Rows are converted in batches, so that millions of names are never held twice.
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
        # These are packed, so that fetching a row makes no Python object for each frame.
        "boxes": track.boxes.astype(float).tobytes(),
        "absent": track.absent.tobytes(),
        "path": os.fsencode(frames.path.absolute()),
        "images": b"" if isinstance(frames, Video) else os.fsencode("\0".join(frames.names)),
    }


def _printable(name: str) -> str:
    """Escape a file name that is not UTF-8, since Arrow would refuse it."""
    return name.encode(errors="backslashreplace").decode()


def _file_sizes(frames: Frames) -> Sequence[int]:
    """Return file sizes for the fingerprint: of millions of frames, only a sequence's ends."""
    if isinstance(frames, Video):
        return [frames.path.stat().st_size]
    ends = [frames.path / name for name in (frames.names[0], frames.names[-1])]
    return [len(frames), *(path.stat().st_size for path in ends if path.exists())]


Collection = Recordings | PhotoClips
Mix = list[tuple[Collection, Source]]


class ValidationClips:
    """The validation clips by index. They do not depend on the run's seed."""

    def __init__(self, collections: Iterable[Collection], photo_clips: int) -> None:
        self._entries = [
            (clips, number)
            for clips in collections
            for number in range(photo_clips if isinstance(clips, PhotoClips) else len(clips))
        ]

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Clip:
        collection, number = self._entries[index]
        repeat, row = divmod(number, len(collection))
        rng = rng_for(0, "validation", number)
        clip: Clip = collection.clip(row, rng)
        if len(clip.track.boxes) == 1:
            clip = Panned(clip, rng)
        clip.track.name += f"#{repeat + 1}" if repeat else ""
        return clip


@dataclass
class Data:
    """All of a run's data, with the fingerprints that a resume checks."""

    training: Mix
    validation: ValidationClips
    fingerprints: dict[str, str]


def open_data(config: Config) -> Data:
    """Open the training mix. Without validation data, hold out a fixed part of each collection."""
    cache = config.cache
    val_paths = [path for path in (config.val_data, *config.extra_val_data) if path]
    validation = [open_collection(path, "val", cache) for path in val_paths]
    sources = [Source(config.data), *config.extra_data] if config.data else config.extra_data
    training: Mix = []
    for source in [] if val_paths and config.mode == "test" else sources or [Source()]:
        collection = open_collection(source.path, "train", cache)
        if not val_paths:
            collection, held_out = collection.hold_out()
            validation.append(held_out)
        training.append((collection, source))
    mix = [(clips.fingerprint, source.weight, source.frame_gap) for clips, source in training]
    fingerprints = {
        "data": files.digest(mix),
        "val_data": files.digest(clips.fingerprint for clips in validation),
    }
    return Data(training, ValidationClips(validation, config.photo_clips), fingerprints)


def open_collection(source: str, split: Split, cache: Path) -> Collection:
    """Open annotated clips in any known layout, or else photos: the built-in ones for no path."""
    if not source:
        return PhotoClips(built_in_photos())
    path = files.user_path(source)
    try:
        if recordings := index_recordings(_annotated(path, split), source, cache):
            return recordings
    except UnicodeEncodeError:
        raise UserError(f"{source} holds a name that no file can have") from None
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from None
    if path.is_dir():
        _check_meant_as_photos(path)
    require(
        path.suffix.lower() not in VIDEO_SUFFIXES,
        f"{source} is a video; name a folder that holds it and its groundtruth.txt",
    )
    photos = open_photos(source, cache)
    logger.info(f"{source}: {len(photos):,} unlabelled photos, to be made into clips")
    return PhotoClips(photos)


def _annotated(path: Path, split: Split) -> Iterable[Annotated]:
    if path.is_dir():
        newest_coco = max(path.glob(f"annotations/instances_{split}*.json"), default=None)
        return read_coco(newest_coco) if newest_coco else find_sequences(path, split)
    if path.suffix.lower() == ".json":
        return read_coco(path)
    return read_csv(path) if path.suffix.lower() in (".csv", ".tsv") else ()


def _check_meant_as_photos(folder: Path) -> None:
    """Refuse misnamed annotations, which would silently turn a video's frames into photos."""
    videos = files.list_files(folder, VIDEO_SUFFIXES)
    texts = files.list_files(folder, [".txt", ".csv", ".json"])
    strays = [name for name in texts if re.search(r"truth|gt\.|anno|boxes", name.lower())]
    if strays or (videos and not files.list_files(folder, IMAGE_SUFFIXES)):
        raise UserError(
            f"{folder} holds {(strays or videos)[0]}, but no folder with a groundtruth.txt. Give "
            "each video a folder with one, or name the CSV or COCO file itself"
        )
    if videos:
        logger.warning(f"{folder}: leaving out {len(videos)} videos with no groundtruth.txt")

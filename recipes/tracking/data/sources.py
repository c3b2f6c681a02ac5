"""Opening the paths in a config as the training mix and the validation clips."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow

from recipes.tracking.config import Config, Source
from recipes.tracking.data.annotations import read_coco, read_csv
from recipes.tracking.data.clips import Annotated, Clip, Recording, Track
from recipes.tracking.data.frames import VIDEO_SUFFIXES, Frames, ImageSequence
from recipes.tracking.data.layouts import find_sequences
from recipes.tracking.data.scenes import Panned, PhotoClips
from recipes.tracking.data.video import Video
from toolkit import Splits, UserError, files, logger, require, split_data
from toolkit.data import (
    IMAGE_SUFFIXES,
    Part,
    built_in_photos,
    fingerprint_files,
    hash_groups,
    hold_out_groups,
    open_photo_parts,
    rng_for,
)

_HELD_OUT_SHARE, _MAX_HELD_OUT = 0.1, 50
_TRACKS_PER_BATCH = 256
# Past this many frames, a fingerprint covers only each track's key frames.
_MAX_FINGERPRINTED_FRAMES = 100_000


@dataclass(frozen=True)
class Recordings:
    """Annotated clips, indexed in an Arrow table that loader workers share without copying."""

    table: datasets.Dataset
    fingerprint: str
    cache: Path
    unit = "clip"

    def __len__(self) -> int:
        return len(self.table)

    @property
    def names(self) -> list[str]:
        """The sequence that each track is in, so that a clip's tracks stay together."""
        return self.table["sequence"][:]

    @property
    def sizes(self) -> np.ndarray:
        return np.array(self.table["bytes"][:], np.int64)

    def hashes(self, indices: Sequence[int]) -> np.ndarray:
        """Hash each track's video, or its first, middle and last frames."""
        keys = self.table["key_files"][:]
        return hash_groups([os.fsdecode(keys[index]).split("\0") for index in indices], self.cache)

    def clip(self, index: int, rng: np.random.Generator) -> Recording:
        row = self.table[index]
        boxes = np.frombuffer(row["boxes"]).reshape(-1, 4)
        absent = np.frombuffer(row["absent"], bool)
        track = Track(row["name"], row["sequence"], tuple(row["size"]), boxes, absent)
        path = Path(os.fsdecode(row["path"]))
        names = os.fsdecode(row["images"])
        frames = ImageSequence(path, names.split("\0")) if names else Video(path)
        return Recording(track, frames, self.cache)

    def hold_out(self, share: float, *, group_by: str | None) -> tuple["Recordings", "Recordings"]:
        """Split into (training, validation) by sequence, whatever the seed."""
        training, validation = hold_out_groups(self.names, group_by, share, _MAX_HELD_OUT)
        return self.select(training), self.select(validation)

    def select(self, indices: Sequence[int]) -> "Recordings":
        table = self.table.select(indices, keep_in_memory=True)
        return Recordings(table, files.digest([self.fingerprint, *indices]), self.cache)


def index_recordings(found: Iterable[Annotated], source: str, cache: Path) -> Recordings | None:
    """Index and report the usable tracks of `source`. Return None if it has no tracks."""
    rows: list[dict[str, Any]] = []
    batches, identities, frame_count = [], [], 0
    hashed_files: dict[str, None] = {}
    unusable_counts: Counter[str] = Counter()
    for track, frames in found:
        is_first_box_only = np.isnan(track.boxes[1:]).all() and len(track.usable)
        unusable = len(track.boxes) - len(track.usable) - track.absent.sum()
        if unusable and not is_first_box_only:
            unusable_counts[track.name] = unusable
        if len(track.usable):
            rows.append(_row(track, frames))
            described = (rows[-1][key] for key in ("name", "sequence", "boxes", "absent"))
            identities.append(files.digest([*described, len(frames)]))
            is_full = len(hashed_files) > _MAX_FINGERPRINTED_FRAMES
            hashed_files |= dict.fromkeys(_files_of(frames, only_keys=is_full))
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
    fingerprint = files.digest([*identities, fingerprint_files(list(hashed_files), cache)])
    table = datasets.Dataset(pyarrow.Table.from_batches(batches), fingerprint=fingerprint)
    return Recordings(table, fingerprint, cache)


def _row(track: Track, frames: Frames) -> dict[str, Any]:
    key_files = _files_of(frames, only_keys=True)
    return {
        "name": _printable(track.name),
        "sequence": _printable(track.sequence),
        "size": track.size,
        # These are packed, so that fetching a row makes no Python object for each frame.
        "boxes": track.boxes.astype(float).tobytes(),
        "absent": track.absent.tobytes(),
        "path": os.fsencode(frames.path.absolute()),
        "images": b"" if isinstance(frames, Video) else os.fsencode("\0".join(frames.names)),
        "key_files": os.fsencode("\0".join(key_files)),
        "bytes": sum(files.version(path).size for path in key_files),
    }


def _printable(name: str) -> str:
    """Escape a file name that is not UTF-8, since Arrow would refuse it."""
    return name.encode(errors="backslashreplace").decode()


def _files_of(frames: Frames, only_keys: bool) -> list[str]:
    """List the files that hold `frames`. The key frames are the first, middle and last ones."""
    path = frames.path.absolute()
    if isinstance(frames, Video):
        return [str(path)]
    names = frames.names
    keys = dict.fromkeys([names[0], names[len(names) // 2], names[-1]])
    return [os.path.join(path, name) for name in (keys if only_keys else names)]  # noqa: PTH118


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
    test: ValidationClips
    splits: Splits[Any]
    fingerprints: dict[str, str]


def open_data(config: Config) -> Data:
    """Open the training mix, and the validation and test clips."""
    open_parts = partial(open_collections, cache=config.cache)
    extra = [source.path for source in config.extra_data]
    splits: Splits[Any] = split_data(
        config, open_parts, _HELD_OUT_SHARE, extra, config.extra_val_data
    )
    sources = [Source(config.data or "")] * bool(config.data or not extra) + config.extra_data
    mix = list(zip(splits.training, sources, strict=True)) if config.mode == "train" else []
    shares = [(source.weight, source.frame_gap) for source in sources]
    fingerprints = splits.fingerprints
    fingerprints["data"] = files.digest([fingerprints["data"], shares])
    validation = ValidationClips(splits.validation, config.photo_clips)
    return Data(
        mix, validation, ValidationClips(splits.test, config.photo_clips), splits, fingerprints
    )


def open_collections(
    source: str, wanted: Sequence[Part], cache: Path
) -> Iterator[tuple[Part, Collection]]:
    """Open the wanted splits of clips in any known layout, or else of photos, for `split_data`."""
    if not source:
        yield "train", PhotoClips(built_in_photos())
        return
    path, has_clips = files.user_path(source), False
    try:
        found = _annotated(path, wanted)
        for part in (part for part in wanted if part in found):
            tracks = chain(*found[part])
            if wanted[0] == "train" != part:  # A server scores some splits, and hides their boxes.
                tracks = chain(clip for clip in tracks if len(clip[0].usable) > 1)
            name = source if len(found) == 1 else f"{source} ({part})"
            if recordings := index_recordings(tracks, name, cache):
                has_clips = True
                yield part, recordings
    except UnicodeEncodeError:
        raise UserError(f"{source} holds a name that no file can have") from None
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from None
    if has_clips or (found and "train" not in found and wanted[0] == "train"):
        return
    if path.is_dir():
        _check_meant_as_photos(path)
    require(
        path.suffix.lower() not in VIDEO_SUFFIXES,
        f"{source} is a video; name a folder that holds it and its groundtruth.txt",
    )
    for part, photos in open_photo_parts(source, wanted, cache):
        logger.info(f"{source}: {len(photos):,} unlabelled photos, to be made into clips")
        yield part, PhotoClips(photos)


def _annotated(path: Path, wanted: Sequence[Part]) -> dict[Part, list[Iterator[Annotated]]]:
    if path.is_dir():
        # COCO's 36,000 validation objects are too many to track, unless they are asked for.
        for part in wanted[:1] if wanted[0] == "train" else wanted:
            if newest := max(path.glob(f"annotations/instances_{part}*.json"), default=None):
                return {part: [read_coco(newest)]}
        return find_sequences(path)
    if path.suffix.lower() == ".json":
        return {"train": [read_coco(path)]}
    return {"train": [read_csv(path)]} if path.suffix.lower() in (".csv", ".tsv") else {}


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

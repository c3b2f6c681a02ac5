"""From the paths in a config to the training mix and the validation clips."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from recipes.tracking.config import Config, Source
from recipes.tracking.data import coco, layouts, tables
from recipes.tracking.data.clips import Clip
from recipes.tracking.data.frames import VIDEO_SUFFIXES
from recipes.tracking.data.layouts import Annotated, Split
from recipes.tracking.data.photo_clips import PhotoClips
from recipes.tracking.data.recordings import Recordings, index_recordings
from toolkit import UserError, files, logger, require
from toolkit.data import IMAGE_SUFFIXES, built_in_photos, open_photos, rng_for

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
        clip = collection.validation_clip(row, rng_for(0, "validation", number))
        clip.track.name += f"#{repeat + 1}" if repeat else ""
        return clip


@dataclass
class Data:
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
    """Annotated clips in any known layout, else photos. An empty path gives the built-in ones."""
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
        file = coco.coco_file(path, split)
        return coco.read_coco(file) if file else layouts.find_sequences(path, split)
    if path.suffix.lower() == ".json":
        return coco.read_coco(path)
    return tables.read_csv(path) if path.suffix.lower() in (".csv", ".tsv") else ()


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

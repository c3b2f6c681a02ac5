"""A run's photos, holes and lines, which are opened and checked before any work."""

import copy
import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch

from recipes.inpainting.config import MaskedPhotoConfig, Masks, PhotoConfig
from recipes.inpainting.data.masks import TrainingHoles, ValidationHoles
from recipes.inpainting.data.tiles import brick_wall, split_into_tiles
from recipes.inpainting.networks.wireframe import WireframeDetector
from recipes.inpainting.structure.lines import DetectedLines, WireframeFiles
from toolkit import files, require
from toolkit.data import (
    ImageShards,
    Photo,
    Photos,
    Stream,
    built_in_photos,
    open_photos,
    photos_in_memory,
)

Lines = Callable[[Photo], np.ndarray]
_BUILT_IN_VALIDATION = ("astronaut.png", "chelsea.png", "rocket.jpg")
# Without validation data, a twentieth of the first rows, up to this many, is held out.
_HEAD_ROWS = 2000
# This many photos are kept in memory, to stand in for unreadable ones.
_SPARES = 32


class StreamedPhotos:
    """Photos read in order from parquet or WebDataset shards, or from a Hub dataset."""

    def __init__(self, source: str, window: int, holds_out: bool) -> None:
        self._shards, self._held_out = ImageShards(source), 0
        head = list(itertools.islice(self._read(0), _HEAD_ROWS if holds_out else _SPARES))
        require(len(head) > holds_out, f"the first shard of {source} has too few rows")
        self._held_out = max(len(head) // 20, 1) if holds_out else 0
        held_out, spares = head[: self._held_out], head[self._held_out :][:_SPARES]
        self.fingerprint = files.digest([self._shards.identity, self._held_out, head[0].source])
        self.held_out: Photos = photos_in_memory(held_out)
        self.spares: Photos = photos_in_memory(spares)
        self.stream = Stream(self._read, len(self._shards), spares, window)

    def _read(self, shard: int) -> Iterator[Photo]:
        rows = enumerate(self._shards.read(shard))
        for number, content in itertools.islice(rows, 0 if shard else self._held_out, None):
            yield Photo(f"row {number} of shard {shard}", content)


def _split(config: PhotoConfig) -> tuple[Photos | StreamedPhotos, Photos, Photos]:
    """Return the training, validation and test photos. The last two differ only for tiles."""
    validation = open_photos(config.val_data, config.cache) if config.val_data else None
    if validation and config.mode == "test":  # The training photos may be long gone.
        return validation, validation, validation
    if config.data and config.stream:
        streamed = StreamedPhotos(config.data, config.stream_window, holds_out=not validation)
        validation = validation or streamed.held_out
        return streamed, validation, validation
    if config.data:
        photos = open_photos(config.data, config.cache)
    else:
        is_brick = config.built_in == "brick"
        photos = photos_in_memory([brick_wall()]) if is_brick else built_in_photos()
    if len(photos) == 1 and (config.tile or not validation):
        tiles = split_into_tiles(photos[0], config.tile)
        return (tiles[0], validation, validation) if validation else tiles
    if not validation:
        photos, validation = photos.hold_out() if config.data else _hold_out_built_in(photos)
    return photos, validation, validation


def _hold_out_built_in(photos: Photos) -> tuple[Photos, Photos]:
    held_out = [photos.names.index(name) for name in _BUILT_IN_VALIDATION]
    others = [index for index in range(len(photos)) if index not in held_out]
    return photos.select(others), photos.select(held_out)


class Data:
    """The training, validation and test splits, their masks, and their fingerprints."""

    def __init__(self, config: PhotoConfig, needs_lines: bool = True) -> None:
        self._cache, trains = config.cache, config.mode == "train"
        source, self.validation, self.test = _split(config)
        strip = f"the held-out strip of {config.data or 'the brick wall'}"
        self.test_name = None if self.test is self.validation else strip
        """What `results.json` calls the test photos, if they are not the validation photos."""
        self.training: Photos = source.spares if isinstance(source, StreamedPhotos) else source
        """The training photos or, of a stream, a few of its first ones."""
        self.samples = source.stream if isinstance(source, StreamedPhotos) else source
        """The training photos or their stream, for `run.batches`."""
        self.training.require_readable()
        self.validation.require_readable()
        masked = config if isinstance(config, MaskedPhotoConfig) else MaskedPhotoConfig()
        self.training_holes = TrainingHoles(masked.masks if trains else Masks(), config.cache)
        self.validation_holes = ValidationHoles(masked.val_masks, config.cache)
        folder = config.structure.wireframes if needs_lines and trains else None
        if config.stream and needs_lines and trains:
            require(
                not (folder or config.structure.detector),
                "a stream's lines are OpenCV's; "
                "leave out structure.wireframes and structure.detector",
            )
        self._wireframes = WireframeFiles(folder, self.training) if folder else None
        self.fingerprints = {
            "data": source.fingerprint,
            "val_data": self.validation.fingerprint,
            "masks.files": self.training_holes.fingerprint,
            "val_masks": self.validation_holes.fingerprint,
        }

    def training_lines(self, detector: WireframeDetector | None, device: torch.device) -> Lines:
        """Return the source of the training photos' lines. Every process must call this."""
        return self._wireframes or self.detected_lines(self.training, detector, device)

    def detected_lines(
        self, photos: Photos, detector: WireframeDetector | None, device: torch.device
    ) -> Lines:
        # The detector stays on the CPU, where a loader worker can use it after a cache miss.
        lines = DetectedLines(detector and copy.deepcopy(detector).cpu(), self._cache)
        lines.warm(photos, device)
        return lines

"""A run's photos, holes and lines, which are opened and checked before any work."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from recipes.inpainting.config import MaskedPhotoConfig, Masks, PhotoConfig
from recipes.inpainting.data.masks import TrainingHoles, ValidationHoles
from recipes.inpainting.data.tiles import Tiles, brick_wall, split_into_tiles
from recipes.inpainting.networks.wireframe import WireframeDetector
from recipes.inpainting.structure.lines import DetectedLines, WireframeFiles
from toolkit import Run, Splits, files, find_start, logger, require, split_data
from toolkit.data import (
    ImageShards,
    Part,
    Photo,
    Photos,
    Stream,
    built_in_photos,
    hash_bytes,
    open_photo_parts,
    photos_in_memory,
)

Lines = Callable[[Photo], np.ndarray]
_BUILT_IN_VALIDATION = ("astronaut.png", "chelsea.png", "rocket.jpg")
# Without validation data, a twentieth of the first rows, up to this many, is held out.
_HEAD_ROWS = 2000
# This many photos are kept in memory, to stand in for unreadable ones.
_SPARES = 32
_HELD_OUT_SHARE = 0.05


class StreamedPhotos:
    """Photos read in order from parquet or WebDataset shards, or from a Hub dataset."""

    def __init__(self, config: PhotoConfig) -> None:
        source, holds_out = config.data or "", not config.val_data
        require(not config.group_by, "--group_by needs names, and a stream's rows have none")
        self._shards, self._skipped = ImageShards(source), 0
        self._held_out: set[int] = set()
        head = list(itertools.islice(self._read(0), _HEAD_ROWS if holds_out else _SPARES))
        require(len(head) > holds_out, f"the first shard of {source} has too few rows")
        self._skipped = max(len(head) // 20, 1) if holds_out else 0

        def open_parts(name: str, wanted: Sequence[Part]) -> Iterator[tuple[Part, Photos]]:
            if wanted[0] != "train":
                yield from open_photo_parts(name, wanted, config.cache)
                return
            yield "train", photos_in_memory(head[self._skipped :][:_SPARES])
            if holds_out:
                yield "val", photos_in_memory(head[: self._skipped])

        self.splits = split_data(config, open_parts, _HELD_OUT_SHARE)
        """Its training photos are only the first few, which stand in for unreadable ones."""
        for photos in (*self.splits.validation, *self.splits.test):
            self._held_out |= set(photos.hashes(range(len(photos))).tolist()) - {0}
        self.fingerprint = files.digest([self._shards.fingerprint(config.cache), head[0].source])
        spares = [photos[index] for photos in self.splits.training for index in range(len(photos))]
        self.stream = Stream(self._read, len(self._shards), spares, config.stream_window)

    def _read(self, shard: int) -> Iterator[Photo]:
        rows, copies = enumerate(self._shards.read(shard)), 0
        for number, content in itertools.islice(rows, 0 if shard else self._skipped, None):
            if hash_bytes(content) in self._held_out:
                copies += 1
            else:
                yield Photo(f"row {number} of shard {shard}", content)
        if copies:
            logger.warning(f"left out of training, as held out too: {copies:,} of shard {shard}")


def _open_parts(
    config: PhotoConfig, source: str, wanted: Sequence[Part]
) -> Iterator[tuple[Part, Photos]]:
    """Open a source's own splits. A lone photo to train on is cut into tiles."""
    if wanted[0] != "train":
        return open_photo_parts(source, wanted, config.cache)
    if source:
        parts = dict(open_photo_parts(source, wanted, config.cache))
    elif config.built_in == "brick":
        parts = {"train": photos_in_memory([brick_wall()])}
    else:
        parts = _built_in_parts() if "val" in wanted else {"train": built_in_photos()}
    is_alone = parts.keys() == {"train"} and len(parts["train"]) == 1
    if is_alone and (config.tile or "val" in wanted):
        saved = find_start(config).saved if config.mode == "test" else None
        advice = "another --tile would test on pixels that were trained on; leave it out"
        require(not saved or saved.config.tile == config.tile, advice)
        training, validation, test = split_into_tiles(parts["train"][0], config.tile)
        parts = {"train": training}
        if "val" in wanted:
            parts |= {"val": validation, "test": test}
    return ((part, parts[part]) for part in wanted if part in parts)


def _built_in_parts() -> dict[Part, Photos]:
    photos = built_in_photos()
    held_out = [photos.names.index(name) for name in _BUILT_IN_VALIDATION]
    others = [index for index in range(len(photos)) if index not in held_out]
    return {"train": photos.select(others), "val": photos.select(held_out)}


class Data:
    """The training, validation and test splits, their masks, and their fingerprints."""

    def __init__(self, config: PhotoConfig, needs_lines: bool = True) -> None:
        self._cache, trains = config.cache, config.mode == "train"
        reads_data = trains or not (config.val_data or config.test_data)
        streamed = StreamedPhotos(config) if config.data and config.stream and reads_data else None
        self.splits: Splits[Photos] = (
            streamed.splits
            if streamed
            else split_data(config, partial(_open_parts, config), _HELD_OUT_SHARE)
        )
        (self.validation,), (self.test,) = self.splits.validation, self.splits.test
        (self.training,) = self.splits.training
        """The training photos or, of a stream, a few of its first ones."""
        self.samples = streamed.stream if streamed else self.training
        """The training photos or their stream, for `run.batches`."""
        strip = f"the held-out strip of {config.data or 'the brick wall'}"
        if self.splits.test_name and isinstance(self.test, Tiles):
            self.splits = replace(self.splits, test_name=strip)
        self.test.require_readable()
        if trains:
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
            **self.splits.fingerprints,
            **({"data": streamed.fingerprint} if streamed else {}),
            "masks.files": self.training_holes.fingerprint,
            "val_masks": self.validation_holes.fingerprint,
        }

    def record_training(self, run: Run) -> None:
        """Record the training photos in the run folder. A stream's are not known in advance."""
        if self.samples is self.training:
            self.splits.record_training(run)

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

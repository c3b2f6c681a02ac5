"""A run's photos, holes and lines, opened and checked before any work."""

import copy
from collections.abc import Callable

import numpy as np
import torch

from recipes.inpainting.config import MaskedPhotoConfig, Masks, PhotoConfig
from recipes.inpainting.data.masks import TrainingHoles, ValidationHoles
from recipes.inpainting.data.streaming import StreamedPhotos
from recipes.inpainting.data.tiles import brick_wall, split_into_tiles
from recipes.inpainting.networks.wireframe import WireframeDetector
from recipes.inpainting.structure.lines import DetectedLines, WireframeFiles
from toolkit import require
from toolkit.data import Photo, Photos, built_in_photos, open_photos, photos_in_memory

Lines = Callable[[Photo], np.ndarray]
_BUILT_IN_VALIDATION = ("astronaut.png", "chelsea.png", "rocket.jpg")


def _split(config: PhotoConfig) -> tuple[Photos | StreamedPhotos, Photos, Photos]:
    """Training, validation and test photos. The last two differ only for a single photo's tiles."""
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
        """Of a stream, only a few of its first photos."""
        self.samples = source.stream if isinstance(source, StreamedPhotos) else source
        """What the training loader takes."""
        self.training.require_readable()
        self.validation.require_readable()
        masked = config if isinstance(config, MaskedPhotoConfig) else MaskedPhotoConfig()
        self.training_holes = TrainingHoles(masked.masks if trains else Masks(), config.cache)
        self.validation_holes = ValidationHoles(masked.val_masks, config.cache)
        folder = config.structure.wireframes if needs_lines and trains else None
        require(
            not (
                config.stream and needs_lines and trains and (folder or config.structure.detector)
            ),
            "a stream's lines are OpenCV's; leave out structure.wireframes and structure.detector",
        )
        self._wireframes = WireframeFiles(folder, self.training) if folder else None
        self.fingerprints = {
            "data": source.fingerprint,
            "val_data": self.validation.fingerprint,
            "masks.files": self.training_holes.fingerprint,
            "val_masks": self.validation_holes.fingerprint,
        }

    def training_lines(self, detector: WireframeDetector | None, device: torch.device) -> Lines:
        """The source of the training photos' lines. Every process must call this."""
        return self._wireframes or self.detected_lines(self.training, detector, device)

    def detected_lines(
        self, photos: Photos, detector: WireframeDetector | None, device: torch.device
    ) -> Lines:
        # On the CPU, where a loader worker can use it after a cache miss.
        lines = DetectedLines(detector and copy.deepcopy(detector).cpu(), self._cache)
        lines.warm(photos, device)
        return lines

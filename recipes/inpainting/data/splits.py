"""A run's photos, holes and lines, opened and checked before any work."""

import copy
from collections.abc import Callable

import numpy as np
import torch

from recipes.inpainting.config import MaskedPhotoConfig, Masks, PhotoConfig
from recipes.inpainting.data.masks import TrainingHoles, ValidationHoles
from recipes.inpainting.data.streaming import StreamedPhotos
from recipes.inpainting.networks.wireframe import WireframeDetector
from recipes.inpainting.structure.lines import DetectedLines, WireframeFiles
from toolkit import require
from toolkit.data import Photo, Photos, built_in_photos, open_photos

Lines = Callable[[Photo], np.ndarray]
_BUILT_IN_VALIDATION = ("astronaut.png", "chelsea.png", "rocket.jpg")


def _split(config: PhotoConfig) -> tuple[Photos | StreamedPhotos, Photos]:
    validation = open_photos(config.val_data, config.cache) if config.val_data else None
    if validation and config.mode == "test":  # The training photos may be long gone.
        return validation, validation
    if config.data and config.stream:
        streamed = StreamedPhotos(config.data, config.stream_window, holds_out=not validation)
        return streamed, validation or streamed.held_out
    if validation:
        training = open_photos(config.data, config.cache) if config.data else built_in_photos()
        return training, validation
    if config.data:
        return open_photos(config.data, config.cache).hold_out()
    photos = built_in_photos()
    held_out = [photos.names.index(name) for name in _BUILT_IN_VALIDATION]
    others = [index for index in range(len(photos)) if index not in held_out]
    return photos.select(others), photos.select(held_out)


class Data:
    """The training and validation splits, their masks, and their fingerprints."""

    def __init__(self, config: PhotoConfig, needs_lines: bool = True) -> None:
        self._cache, trains = config.cache, config.mode == "train"
        source, self.validation = _split(config)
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
        lines = DetectedLines(copy.deepcopy(detector), self._cache)
        lines.warm(photos, device)
        return lines

"""Segmenting scans with a trained model."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import torch
from torch import Tensor

from recipes.volumes.config import Config
from recipes.volumes.data.nifti import Scan
from recipes.volumes.data.preprocessing import (
    ImageOrPath,
    ScanSource,
    Volume,
    as_scan,
    grid_for,
    open_for_model,
    preprocess,
    require_fit,
)
from recipes.volumes.data.targets import Targets
from recipes.volumes.export import export_network
from recipes.volumes.loading import load_network
from recipes.volumes.networks.network import Network
from recipes.volumes.performance import predictor
from recipes.volumes.postprocessing import keep_largest_components, millilitres
from recipes.volumes.sliding_window import classes_on_scan, logit_slabs, planes_on_scan
from toolkit import files, load_config, require
from toolkit.checkpoint import SavedModel, find_model
from toolkit.performance import Performance

MAX_PROBABILITIES = 1 << 31


class Segmenter:
    """Turns a 3-D scan into a label map on the same voxel grid. Make one with `load`.

    Example:
        >>> segmenter = Segmenter.load("runs/segmentation/demo")
        >>> segmenter("scan.nii.gz").to_filename("labels.nii.gz")
    """

    def __init__(self, network: Network, config: Config, performance: Performance) -> None:
        self.network, self.config, self._device = network, config, performance.device
        self.targets, self._predict = Targets(config), predictor(network, performance)
        self._others: list[Segmenter] = []  # The rest of an ensemble.
        self._keeps_largest = False

    @classmethod
    def load(
        cls,
        model: str | Path | Sequence[str | Path],
        config: str | Path | None = None,
        device: str | torch.device | None = None,
        compile: bool = False,
        *,
        flips: bool | None = None,
        largest_component: bool = False,
    ) -> "Segmenter":
        """Load a trained model.

        Args:
            model: A run folder, a checkpoint, an exported folder, a Hub id, or a checkpoint file
                of the original project. A list of them is an ensemble, which averages their
                probabilities.
            config: A preset or YAML file. Only for the original's checkpoints, which hold no
                settings.
            device: Where to run. By default the best that is available.
            compile: Compile the network first. This pays off over hundreds of scans.
            flips: Average over the flips that the model trained with, or over none. By default
                as in its validation.
            largest_component: Keep only the largest connected part of each structure.
        """
        names = [model] if isinstance(model, str | Path) else list(model)
        require(names, "an ensemble needs at least one model")
        performance, members = Performance.for_use(device, compile), []
        for name in names:
            network, settings = _load_member(name, config, flips)
            members.append(cls(performance.place(network).eval(), settings, performance))
            require(
                _task(settings) == _task(members[0].config),
                f"{name} and {names[0]} differ in their channels, label values or regions, so "
                "they make no ensemble",
            )
        first, *others = members
        first._others, first._keeps_largest = others, largest_component
        return first

    def __call__(self, scan: ScanSource) -> nibabel.Nifti1Image:
        """Segment one scan.

        Args:
            scan: A nibabel image in any orientation, or the path of a NIfTI, NRRD or MetaImage
                file or of a DICOM series. For a file per modality, a list of them, or the path
                of `NAME_0000`.

        Returns:
            An image of the dataset's label values, with the scan's shape and affine.
        """
        opened = open_for_model(scan, self.config)
        if self._others:
            classes = [self.targets.decode(logits).cpu() for logits in self._mean_planes(opened)]
            return opened.label_image(self._label_values(torch.stack(classes)))
        volume = preprocess(opened, self.config.preprocessing)
        return opened.label_image(self.labels(opened, volume))

    def with_probabilities(
        self, scan: ScanSource
    ) -> tuple[nibabel.Nifti1Image, nibabel.Nifti1Image]:
        """Segment one scan, and keep the probabilities too.

        Args:
            scan: As for calling the segmenter.

        Returns:
            The label map, and a float32 image on the same grid. Its fourth axis holds the
            background and the labels in rising order, or else the regions.
        """
        opened = open_for_model(scan, self.config)
        self.require_fit(opened, probabilities=True)
        classes = torch.empty(opened.shape, dtype=torch.uint8)
        probabilities = torch.empty(*opened.shape, self.targets.outputs)
        for row, logits in enumerate(self._mean_planes(opened)):
            classes[row] = self.targets.decode(logits)
            probabilities[row] = self.targets.probabilities(logits).movedim(0, -1)
        labels = opened.label_image(self._label_values(classes))
        return labels, opened.image_on_grid(probabilities.numpy())

    def volumes(self, labels: ImageOrPath) -> dict[str, float]:
        """Each structure's volume in millilitres, by name.

        Args:
            labels: A label map with this model's label values, as an image or a path.
        """
        return millilitres(as_scan(labels), self.targets)

    def export(self, out: str | Path) -> None:
        """Write the model in a form that needs no run folder.

        Args:
            out: A new folder, or a file name that ends in .onnx.
        """
        require(not self._others, "an ensemble cannot be exported; export each of its models")
        export_network(copy.deepcopy(self.network).cpu(), self.config, files.user_path(out))

    def require_fit(self, scan: Scan, *, probabilities: bool = False) -> None:
        """Refuse, from its header alone, a scan that does not suit the models or is too large."""
        for member in (self, *self._others):
            require_fit(scan, member.config)
        require(
            not probabilities or self.targets.outputs * math.prod(scan.shape) <= MAX_PROBABILITIES,
            f"{scan.name} would have more probabilities than the limit of {MAX_PROBABILITIES:,}",
        )

    def labels(self, scan: Scan, volume: Volume) -> np.ndarray:
        """Label values at the scan's resolution, in RAS order, from its preprocessed `volume`."""
        grid = grid_for(scan, self.config.preprocessing)
        classes = classes_on_scan(self._slabs(volume), self.targets.decode, volume, grid)
        return self._label_values(classes)

    def _slabs(self, volume: Volume) -> Iterator[Tensor]:
        window, settings = self.config.model.window, self.config.inference
        return logit_slabs(self._predict, volume, window, settings, self._device)

    def _planes(self, scan: Scan) -> Iterator[Tensor]:
        settings = self.config.preprocessing
        volume, background = (
            preprocess(scan, settings),
            self.targets.background_logits(self._device),
        )
        return planes_on_scan(self._slabs(volume), background, volume, grid_for(scan, settings))

    def _mean_planes(self, scan: Scan) -> Iterator[Tensor]:
        planes = [member._planes(scan) for member in (self, *self._others)]
        return map(self.targets.mean_logits, zip(*planes, strict=True))

    def _label_values(self, classes: Tensor) -> np.ndarray:
        values = self.targets.values
        labels = values.astype(np.min_scalar_type(values[-1]))[classes.numpy()]
        return keep_largest_components(labels, self.targets) if self._keeps_largest else labels


def _load_member(
    model: str | Path, config: str | Path | None, flips: bool | None
) -> tuple[Network, Config]:
    found = find_model(model)
    require(
        not (config and isinstance(found, SavedModel)),
        f"{model} has its own settings; a config is only for the original's checkpoints",
    )
    network, settings = load_network(found, load_config(Config, config) if config else None)
    if flips is None:
        return network, settings
    axes = settings.augmentation.flip_axes if flips and settings.augmentation.flip else ()
    require(axes or not flips, f"{model} was trained without flips, so they would mislead it")
    return network, replace(settings, inference=replace(settings.inference, mirror_axes=axes))


def _task(config: Config) -> tuple[int, set[int], list[set[int]]]:
    """What an ensemble's models must share for their outputs to mean the same."""
    return config.channels, set(config.labels.values()), list(map(set, config.regions.values()))

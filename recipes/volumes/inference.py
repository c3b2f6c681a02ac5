"""Segmenting scans with a trained model."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from nibabel import Nifti1Image
from torch import Tensor

from recipes.volumes.config import Config
from recipes.volumes.data import preprocessing
from recipes.volumes.data.preprocessing import ImageOrPath, ScanSource, Volume
from recipes.volumes.data.scans import Scan
from recipes.volumes.data.targets import Targets, keep_largest_components
from recipes.volumes.export import export_network
from recipes.volumes.loading import load_network
from recipes.volumes.networks.network import Network
from recipes.volumes.performance import predictor
from recipes.volumes.sliding_window import logit_slabs, planes_on_scan
from toolkit import files, require
from toolkit.checkpoint import SavedModel, find_model
from toolkit.performance import Performance

MAX_PROBABILITIES = 1 << 31


class Segmenter:
    """A model that turns a 3-D scan into a label map on the same grid. Make one with `load`.

    Example:
        >>> segmenter = Segmenter.load("runs/segmentation/demo")
        >>> segmenter("scan.nii.gz").to_filename("labels.nii.gz")
    """

    def __init__(self, network: Network, config: Config, performance: Performance) -> None:
        self.network, self.config, self._device = network, config, performance.device
        self.targets, self._predict = Targets(config), predictor(network, performance)
        self._others: list[Segmenter] = []  # These are the other models of an ensemble.
        self._keeps_largest = False
        self._source: SavedModel | Path | None = None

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
            config: A preset or YAML file for a checkpoint of the original, which has no settings.
            device: Where to run. The default is the best device that is available.
            compile: Compile the network first. This pays off over hundreds of scans.
            flips: Average over the flips that the model trained with, or over none. The default is
                what its validation did.
            largest_component: Keep only the largest connected part of each structure.
        """
        names = [model] if isinstance(model, str | Path) else list(model)
        require(names, "an ensemble needs at least one model")
        performance, members = Performance.for_use(device, compile), []
        for name in names:
            network, settings = load_network(source := find_model(name), config)
            if flips is not None:
                settings = _with_flips(settings, flips, name)
            members.append(cls(performance.place(network).eval(), settings, performance))
            members[-1]._source = source
            require(
                _task(settings) == _task(members[0].config),
                f"{name} and {names[0]} differ in their channels, label values or regions, so "
                "they make no ensemble",
            )
        first, *others = members
        first._others, first._keeps_largest = others, largest_component
        return first

    def __call__(self, scan: ScanSource) -> Nifti1Image:
        """Segment one scan.

        Args:
            scan: A nibabel image in any orientation, or the path of a NIfTI, NRRD or MetaImage
                file or of a DICOM series. For a file per modality, a list of them, or the path
                of `NAME_0000`.

        Returns:
            An image of the dataset's label values, with the scan's shape and affine.
        """
        opened = preprocessing.open_for_model(scan, self.config)
        return opened.image_on_grid(self.labels(self._mean_planes(opened)), "label")

    def with_probabilities(self, scan: ScanSource) -> tuple[Nifti1Image, Nifti1Image]:
        """Segment one scan, and keep the probabilities too.

        Args:
            scan: Anything that calling the segmenter accepts.

        Returns:
            The label map, and a float32 image on the same grid. Its fourth axis holds the
            background and the labels in rising order, or else the regions.
        """
        opened = preprocessing.open_for_model(scan, self.config)
        self.require_fit(opened, probabilities=True)
        classes = torch.empty(opened.shape, dtype=torch.uint8)
        probabilities = torch.empty(*opened.shape, self.targets.outputs)
        for row, logits in enumerate(self._mean_planes(opened)):
            classes[row] = self.targets.decode(logits)
            probabilities[row] = self.targets.probabilities(logits).movedim(0, -1)
        labels = opened.image_on_grid(self._label_values(classes), "label")
        return labels, opened.image_on_grid(probabilities.numpy())

    def volumes(self, labels: ImageOrPath) -> dict[str, float]:
        """Return each structure's volume in millilitres, by name.

        Args:
            labels: A label map with this model's label values, as an image or a path.
        """
        label_map = preprocessing.as_scan(labels)
        values, counts = np.unique_counts(label_map.labels())
        voxel = abs(np.linalg.det(label_map.affine_mm)) / 1000
        return {
            name: float(counts[np.isin(values, structure)].sum() * voxel)
            for name, structure in self.targets.structures.items()
        }

    def export(self, out: str | Path, *, overwrite: bool = False) -> None:
        """Write the model in a form that needs no run folder.

        Args:
            out: A new folder, or a file name that ends in .onnx.
            overwrite: Replace an earlier export.
        """
        require(not self._others, "an ensemble cannot be exported; export each of its models")
        network, out = copy.deepcopy(self.network).cpu(), files.user_path(out)
        export_network(network, self.config, out, source=self._source, overwrite=overwrite)

    def require_fit(self, scan: Scan, *, probabilities: bool = False) -> None:
        """Refuse, from its header alone, a scan that does not suit the models or is too large."""
        for member in (self, *self._others):
            preprocessing.require_fit(scan, member.config)
        require(
            not probabilities or self.targets.outputs * math.prod(scan.shape) <= MAX_PROBABILITIES,
            f"{scan.name} would have more probabilities than the limit of {MAX_PROBABILITIES:,}",
        )

    def planes(self, scan: Scan, volume: Volume | None = None) -> Iterator[Tensor]:
        """Yield one model's logits for each plane of `scan`. `volume` spares preprocessing it."""
        config, device = self.config, self._device
        volume = volume or preprocessing.preprocess(scan, config.preprocessing)
        slabs = logit_slabs(self._predict, volume, config.model.window, config.inference, device)
        grid = preprocessing.grid_for(scan, config.preprocessing)
        return planes_on_scan(slabs, self.targets.background_logits(device), volume, grid)

    def labels(self, planes: Iterator[Tensor]) -> np.ndarray:
        """Turn the logits of a scan's planes into label values, in RAS order."""
        classes = torch.stack([self.targets.decode(logits) for logits in planes])
        return self._label_values(classes.cpu())

    def _mean_planes(self, scan: Scan) -> Iterator[Tensor]:
        planes = [member.planes(scan) for member in (self, *self._others)]
        return map(self.targets.mean_logits, zip(*planes, strict=True))

    def _label_values(self, classes: Tensor) -> np.ndarray:
        values = self.targets.values
        labels = values.astype(np.min_scalar_type(values[-1]))[classes.numpy()]
        return keep_largest_components(labels, self.targets) if self._keeps_largest else labels


def _with_flips(settings: Config, flips: bool, model: str | Path) -> Config:
    """Set inference to average over the flips that the model trained with, or over none."""
    axes = settings.augmentation.flip_axes if flips and settings.augmentation.flip else ()
    require(axes or not flips, f"{model} was trained without flips, so they would mislead it")
    return replace(settings, inference=replace(settings.inference, mirror_axes=axes))


def _task(config: Config) -> tuple[int, set[int], list[set[int]]]:
    """Return what an ensemble's models must share for their outputs to mean the same."""
    return config.channels, set(config.labels.values()), list(map(set, config.regions.values()))

"""Segmenting scans with a trained model."""

import copy
from pathlib import Path

import nibabel
import numpy as np
import torch

from recipes.volumes.config import Config
from recipes.volumes.data.nifti import Scan
from recipes.volumes.data.preprocessing import Volume, grid_for, preprocess, require_fit
from recipes.volumes.data.targets import Targets
from recipes.volumes.export import export_network
from recipes.volumes.loading import load_network
from recipes.volumes.networks.network import Network
from recipes.volumes.performance import predictor
from recipes.volumes.sliding_window import classes_on_scan, logit_slabs
from toolkit import load_config, require
from toolkit.checkpoint import SavedModel, find_model
from toolkit.performance import Performance


class Segmenter:
    """Turns a 3-D scan into a label map on the same voxel grid. Make one with `load`.

    Example:
        >>> segmenter = Segmenter.load("runs/segmentation/demo")
        >>> segmenter("scan.nii.gz").to_filename("labels.nii.gz")
    """

    def __init__(self, network: Network, config: Config, performance: Performance) -> None:
        self.network, self.config, self._device = network, config, performance.device
        self.targets, self._predict = Targets(config), predictor(network, performance)

    @classmethod
    def load(
        cls,
        model: str | Path,
        config: str | Path | None = None,
        device: str | torch.device | None = None,
        compile: bool = False,
    ) -> "Segmenter":
        """Load a trained model.

        Args:
            model: A run folder, a checkpoint, an exported folder, a Hub id, or a checkpoint file
                of the original project.
            config: A preset or YAML file. Only for the original's checkpoints, which hold no
                settings.
            device: Where to run. By default the best that is available.
            compile: Compile the network first. This pays off over hundreds of scans.
        """
        found = find_model(model)
        require(
            not (config and isinstance(found, SavedModel)),
            f"{model} has its own settings; a config is only for the original's checkpoints",
        )
        network, settings = load_network(found, load_config(Config, config) if config else None)
        performance = Performance.for_use(device, compile)
        return cls(performance.place(network).eval(), settings, performance)

    def __call__(self, scan: str | Path | nibabel.Nifti1Image) -> nibabel.Nifti1Image:
        """Segment one scan.

        Args:
            scan: The path of a .nii or .nii.gz file, or a nibabel image, in any orientation.

        Returns:
            An image of the dataset's label values, with the scan's shape and affine.
        """
        if isinstance(scan, str | Path):
            opened = Scan.open(Path(scan).expanduser())
        else:
            opened = Scan(scan, scan.get_filename() or "the scan")
        require_fit(opened, self.config)
        volume = preprocess(opened, self.config.preprocessing)
        return opened.label_image(self.labels(opened, volume))

    def export(self, out: str | Path) -> None:
        """Write the model in a form that needs no run folder.

        Args:
            out: A new folder, or a file name that ends in .onnx.
        """
        export_network(copy.deepcopy(self.network).cpu(), self.config, Path(out).expanduser())

    def labels(self, scan: Scan, volume: Volume) -> np.ndarray:
        """Label values at the scan's resolution, in RAS order, from its preprocessed `volume`."""
        config, values = self.config, self.targets.values
        window, grid = config.model.window, grid_for(scan, config.preprocessing)
        slabs = logit_slabs(self._predict, volume, window, config.inference, self._device)
        classes = classes_on_scan(slabs, self.targets.decode, volume, grid)
        return values.astype(np.min_scalar_type(values[-1]))[classes.numpy()]

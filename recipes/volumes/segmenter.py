"""A trained model in use: a scan in, a label map on the same grid out."""

import copy
from pathlib import Path

import nibabel
import numpy as np
import torch

from recipes.volumes.config import Config
from recipes.volumes.data.nifti import Scan
from recipes.volumes.data.preprocessing import Volume, grid_for, preprocess, require_fit
from recipes.volumes.export import export_network
from recipes.volumes.loading import load_network
from recipes.volumes.networks.network import Network
from recipes.volumes.sliding_window import classes_on_scan, logit_slabs
from recipes.volumes.targets import Targets
from recipes.volumes.tuning import predictor
from toolkit import load_config, require
from toolkit.checkpoint import SavedModel, find_model
from toolkit.performance import Performance


class Segmenter:
    """`Segmenter.load("runs/segmentation/demo")("scan.nii.gz")` gives a NIfTI label map."""

    def __init__(self, network: Network, config: Config, tuning: Performance) -> None:
        self.network, self.config, self._device = network, config, tuning.device
        self._predict = predictor(network, tuning)

    @classmethod
    def load(
        cls,
        model: str | Path,
        config: str | Path | None = None,
        device: str | torch.device | None = None,
        compile: bool = False,
    ) -> "Segmenter":
        """`config`, a preset or a YAML file, describes one of the original's checkpoints."""
        found = find_model(model)
        require(
            not (config and isinstance(found, SavedModel)),
            f"{model} has its own settings; a config is only for the original's checkpoints",
        )
        network, settings = load_network(found, load_config(Config, config) if config else None)
        tuning = Performance.for_use(device, compile)
        return cls(tuning.place(network).eval(), settings, tuning)

    def __call__(self, scan: str | Path | nibabel.Nifti1Image) -> nibabel.Nifti1Image:
        """The dataset's label values, with the scan's shape and affine."""
        if isinstance(scan, str | Path):
            opened = Scan.open(Path(scan).expanduser())
        else:
            opened = Scan(scan, scan.get_filename() or "the scan")
        require_fit(opened, self.config)
        volume = preprocess(opened, self.config.preprocessing)
        return opened.label_image(self.labels(opened, volume))

    def export(self, out: str | Path) -> None:
        """Write a model folder, or ONNX if `out` ends in .onnx."""
        export_network(copy.deepcopy(self.network).cpu(), self.config, Path(out).expanduser())

    def labels(self, scan: Scan, volume: Volume) -> np.ndarray:
        """Label values at the scan's own voxels, in RAS order, from its pre-processed volume."""
        config, targets = self.config, Targets(self.config)
        window, grid = config.model.window, grid_for(scan, config.preprocessing)
        slabs = logit_slabs(self._predict, volume, window, config.inference, self._device)
        classes = classes_on_scan(slabs, targets.decode, volume, grid)
        return targets.values.astype(np.min_scalar_type(targets.values[-1]))[classes.numpy()]

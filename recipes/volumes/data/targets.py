"""The structures to segment, and how their label values map to the network's outputs."""

import functools
from collections.abc import Sequence

import numpy as np
import skimage.measure
import torch
from einops import einsum
from torch import Tensor

from recipes.volumes.config import Config
from recipes.volumes.data.scans import Scan
from toolkit import UserError, require

MAX_LABELS = 255
_CERTAIN = 1e3


class Targets:
    """A softmax over the background and the labels, or one sigmoid for each region."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.values = np.unique([0, *config.labels.values()])
        """The label values in rising order. A voxel's class is its value's index here."""
        singles = {name: (value,) for name, value in config.labels.items()}
        self.structures = config.regions or singles
        """The label values of each structure that is scored, by name."""
        members = [np.isin(self.values, region) for region in config.regions.values()]
        self._members = np.array(members or np.eye(len(self.values)), bool)
        """`[outputs, classes]`: which classes each output stands for."""
        self.outputs = len(self._members)

    def check(self) -> None:
        """Refuse too many labels, and regions or key labels that name an unknown value."""
        config, known = self._config, self.values[1:].tolist()
        require(len(known) <= MAX_LABELS, f"{len(known)} labels are over the limit of {MAX_LABELS}")
        require(self.values[0] == 0 < min(config.labels.values()), "labels must be above 0")
        named = {f"regions.{name}": values for name, values in config.regions.items()}
        for key, values in {**named, "key_labels": config.key_labels}.items():
            require(
                set(values) <= set(known),
                f"{key} is {list(values)}, but the data's label values are {known}",
            )

    def encode(self, classes: Tensor) -> Tensor:
        """Turn class indices `[batch, 1, ...]` into boolean targets `[batch, outputs, ...]`."""
        # The indices are Python numbers, because a CUDA graph cannot copy an array to the GPU.
        masks = ([classes == i for i in np.flatnonzero(row).tolist()] for row in self._members)
        return torch.cat([functools.reduce(torch.logical_or, parts) for parts in masks], 1)

    def background_logits(self, device: torch.device) -> Tensor:
        """Return `[outputs]` logits that are certain of the background."""
        return torch.from_numpy(self._members[:, 0]).to(device).float().sub(0.5).mul(_CERTAIN)

    def probabilities(self, logits: Tensor) -> Tensor:
        """Turn `[outputs, ...]` logits into probabilities."""
        return logits.sigmoid() if self._config.regions else logits.softmax(0)

    def mean_logits(self, members: Sequence[Tensor]) -> Tensor:
        """Return the logits of an ensemble's mean probabilities."""
        if len(members) == 1:
            return members[0]
        mean = torch.stack([self.probabilities(logits) for logits in members]).mean(0)
        return mean.logit(eps=1e-6) if self._config.regions else mean.log()

    def decode(self, logits: Tensor) -> Tensor:
        """Return the likeliest class at each voxel of `[outputs, ...]` logits.

        With regions, a class scores the sum of its regions' logits. That equals thresholding each
        sigmoid at 0.5 wherever the thresholded regions describe some class.
        """
        if self._config.regions:
            members = torch.from_numpy(self._members).to(logits)
            logits = einsum(members, logits, "output cls, output ... -> cls ...")
        return logits.max(0).indices.byte()

    def classes_of(self, label_map: Scan) -> Tensor:
        """Read a label map as uint8 class indices, and refuse an unknown value."""
        labels = label_map.labels()
        if unknown := np.setdiff1d(labels, self.values).tolist():
            raise UserError(
                f"{label_map.name} holds the label value {unknown[0]}, "
                f"but the known ones are {self.values.tolist()}"
            )
        return torch.from_numpy(self.values.searchsorted(labels).astype(np.uint8))


def keep_largest_components(labels: np.ndarray, targets: Targets) -> np.ndarray:
    """Keep each structure's largest part, of voxels that share a face, an edge or a corner.

    A voxel that leaves a region stays in its other regions, if some label value stands for that:
    a stray piece of tumour core becomes plain tumour, and not a hole in it.
    """
    labels = labels.copy()
    structures = sorted(targets.structures.values(), key=len, reverse=True)
    values = targets.values.tolist()
    memberships = {value: {one for one in structures if value in one} for value in values}
    for structure in structures:
        components = skimage.measure.label(np.isin(labels, structure))
        largest = np.bincount(components[components > 0], minlength=1).argmax()
        is_stray = (components > 0) & (components != largest)
        for value in structure:
            remaining = memberships[value] - {structure}
            fitting = [other for other in memberships if memberships[other] <= remaining]
            replacement = max(fitting, key=lambda other: len(memberships[other]))
            labels[is_stray & (labels == value)] = replacement
    return labels

"""How label values become the network's outputs and back."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from einops import einsum
from torch import Tensor

from recipes.volumes.config import Config
from toolkit import require

MAX_LABELS = 255
_CERTAIN = 1e3


class Targets:
    """A softmax over the background and the labels, or one sigmoid for each region."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.values = np.unique([0, *config.labels.values()])
        """The label values in rising order. A voxel's class is its value's index here."""
        self.structures = config.regions or {
            name: (value,) for name, value in config.labels.items()
        }
        """What is scored: each name, and the label values that it covers."""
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
        # Compared with Python numbers, because a CUDA graph cannot copy an array to the GPU.
        masks = ([classes == i for i in np.flatnonzero(row).tolist()] for row in self._members)
        return torch.cat([functools.reduce(torch.logical_or, parts) for parts in masks], 1)

    def background_logits(self, device: torch.device) -> Tensor:
        """`[outputs]`: logits that are certain of the background."""
        return torch.from_numpy(self._members[:, 0]).to(device).float().sub(0.5).mul(_CERTAIN)

    def probabilities(self, logits: Tensor) -> Tensor:
        """Of `[outputs, ...]` logits."""
        return logits.sigmoid() if self._config.regions else logits.softmax(0)

    def mean_logits(self, members: Sequence[Tensor]) -> Tensor:
        """The logits of an ensemble's mean probabilities."""
        if len(members) == 1:
            return members[0]
        mean = torch.stack([self.probabilities(logits) for logits in members]).mean(0)
        return mean.logit(eps=1e-6) if self._config.regions else mean.log()

    def decode(self, logits: Tensor) -> Tensor:
        """The likeliest class at each voxel of `[outputs, ...]` logits.

        With regions, a class scores the sum of its regions' logits. That equals thresholding each
        sigmoid at 0.5 wherever the thresholded regions describe some class.
        """
        if self._config.regions:
            members = torch.from_numpy(self._members).to(logits)
            logits = einsum(members, logits, "output cls, output ... -> cls ...")
        return logits.max(0).indices.byte()

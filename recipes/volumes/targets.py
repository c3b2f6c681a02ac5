"""How label values become the network's outputs and back, and the loss between the two."""

import functools

import numpy as np
import torch
from einops import einsum, reduce
from torch import Tensor

from recipes.volumes.config import Config
from toolkit import require

MAX_LABELS = 255
_DICE_EPSILON = 1e-6


class Targets:
    """A softmax over the background and the labels, or one sigmoid for each region."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.values = np.unique([0, *config.labels.values()])
        """The label values in rising order. A voxel's class is its value's index here."""
        self.structures = config.regions or {name: (one,) for name, one in config.labels.items()}
        """What is scored: each name, and the label values that it covers."""
        members = [np.isin(self.values, region) for region in config.regions.values()]
        self._members = np.array(members or np.eye(len(self.values)), bool)
        """`[outputs, classes]`: which classes each output stands for."""

    def check(self) -> None:
        config, known = self._config, self.values[1:].tolist()
        require(len(known) <= MAX_LABELS, f"{len(known)} labels are over the limit of {MAX_LABELS}")
        require(self.values[0] == 0 < min(config.labels.values()), "labels must be above 0")
        named = {f"regions.{name}": values for name, values in config.regions.items()}
        for key, values in {**named, "key_labels": config.key_labels}.items():
            require(
                set(values) <= set(known),
                f"{key} is {list(values)}, but the data's label values are {known}",
            )

    @property
    def outputs(self) -> int:
        return len(self._members)

    def encode(self, classes: Tensor) -> Tensor:
        """From `[batch, 1, ...]` to boolean targets `[batch, outputs, ...]`, on their device."""
        masks = ([classes == one for one in np.flatnonzero(own).tolist()] for own in self._members)
        return torch.cat([functools.reduce(torch.logical_or, own) for own in masks], 1)

    def decode(self, logits: Tensor) -> Tensor:
        """The likeliest class at each voxel. For regions that agree, it is a threshold at ½."""
        if self._config.regions:
            logits = einsum(
                torch.from_numpy(self._members).to(logits), logits, "o c, o ... -> c ..."
            )
        return logits.max(0).indices.byte()


def segmentation_losses(logits: Tensor, target: Tensor, config: Config) -> dict[str, Tensor]:
    """Soft Dice with squared terms, per sample and output, plus the weighted cross-entropy."""
    target = target.to(logits)
    if config.regions:
        probabilities = logits.sigmoid()
        entropy = torch.nn.functional.binary_cross_entropy_with_logits(logits, target)
    else:
        log_probabilities = logits.log_softmax(1)
        probabilities = log_probabilities.exp()
        # By hand, because torch's cross-entropy over volumes is not repeatable on a GPU.
        entropy = -(target * log_probabilities).sum(1).mean()
    overlap = reduce(probabilities * target, "b c ... -> b c", "sum")
    sizes = reduce(probabilities.square() + target, "b c ... -> b c", "sum")
    dice = 1 - (2 * overlap / (sizes + _DICE_EPSILON)).mean()
    return {
        "loss": dice + config.cross_entropy * entropy,
        "dice_loss": dice,
        "cross_entropy": entropy,
    }

"""The training loss: soft Dice plus cross-entropy."""

import torch
import torch.nn.functional as F
from einops import reduce
from torch import Tensor

from recipes.volumes.config import Config


def soft_dice_loss(probabilities: Tensor, target: Tensor, epsilon: float = 1e-6) -> Tensor:
    """Return one minus Dice with squared denominators, averaged over samples and outputs."""
    overlap = reduce(probabilities * target, "b c ... -> b c", "sum")
    sizes = reduce(probabilities.square() + target, "b c ... -> b c", "sum")
    return 1 - (2 * overlap / (sizes + epsilon)).mean()


def segmentation_losses(logits: Tensor, target: Tensor, config: Config) -> dict[str, Tensor]:
    """Return the weighted total as `loss`, and each term before its weight.

    Args:
        logits: `[batch, outputs, x, y, z]`.
        target: One mask per output, of the same shape, from `Targets.encode`.
        config: The source of the weights, and of whether the outputs are overlapping regions.
    """
    target = target.to(logits)
    if config.regions:
        probabilities = logits.sigmoid()
        cross_entropy = F.binary_cross_entropy_with_logits(logits, target)
    else:
        log_probabilities = logits.log_softmax(1)
        probabilities = log_probabilities.exp()
        # `F.cross_entropy` is avoided, because over volumes it is not deterministic on a GPU.
        cross_entropy = -(target * log_probabilities).sum(1).mean()
    # Each entry is `name: (weight, value)`. A term added here is trained and logged.
    terms = {
        "dice_loss": (1.0, soft_dice_loss(probabilities, target)),
        "cross_entropy": (config.cross_entropy, cross_entropy),
    }
    total = torch.stack([weight * value for weight, value in terms.values()]).sum()
    # Keywords make a term named `loss` an error, where it would otherwise replace the total.
    return dict(loss=total, **{name: value for name, (_, value) in terms.items()})

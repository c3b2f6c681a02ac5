"""The training losses, and the target of each cell of the score map."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from recipes.tracking.config import LossConfig
from toolkit import distributed

# Both are Manhattan distances: the first in cells, and the second in box sizes.
_REGRESSION_RADIUS = 2
_CENTRAL_RADIUS = 0.35


class Targets(NamedTuple):
    """The training target of each cell of the score map."""

    distances: Tensor
    """The signed distances to the left, top, right and bottom, `[batch, 4, rows, columns]`."""
    inside: Tensor
    """The cells inside the box, as a mask of `[batch, rows, columns]`."""
    central: Tensor
    """The cells near the box's centre, relative to its size."""
    regressed: Tensor
    """The cells whose boxes are trained."""


def encode(boxes: Tensor, present: Tensor, cells: int, stride: int) -> Targets:
    """Encode `[batch, 4]` boxes in crop pixels as targets. Cell (i, j) lies at stride × (j, i)."""
    steps = torch.arange(cells, device=boxes.device)
    grid = torch.stack(torch.meshgrid(steps, steps, indexing="xy"))
    corner, sides = rearrange(boxes, "b (part xy) -> part b xy 1 1", xy=2)
    distances = torch.cat([grid * stride - corner, corner + sides - grid * stride], dim=1)
    off_centre = ((grid * stride - corner) / sides - 0.5).abs().sum(1)
    centre_cell = (corner + sides // 2) // stride
    present = present[:, None, None]
    inside = present & (distances > 0).all(1)
    central = present & (off_centre < _CENTRAL_RADIUS)
    regressed = present & ((grid - centre_cell).abs().sum(1) <= _REGRESSION_RADIUS)
    return Targets(distances, inside, central, regressed)


def tracking_losses(
    outputs: Mapping[str, Tensor], boxes: Tensor, present: Tensor, stride: int, config: LossConfig
) -> dict[str, Tensor]:
    """Return the weighted loss terms by name, and their sum as `loss`. All of them are logged.

    To add a term, put it in `terms`, and give `LossConfig` a weight of the same name.

    Args:
        outputs: What `SiamABC.forward` returns.
        boxes: `[batch, 4]`, the target's box in the search crop's pixels.
        present: `[batch]`, whether the search crop shows the target.
        stride: Crop pixels per cell.
        config: The weights, and the choice of positive cells.
    """
    logits = outputs["logits"][:, 0]
    targets = encode(boxes, present, logits.shape[1], stride)
    positive = targets.inside if config.positives == "box" else targets.central
    positive_bce, negative_bce = F.softplus(-logits), F.softplus(logits)
    overlap = _iou(outputs["distances"], targets.distances, config.signed_overlap)
    terms = {
        "score": (_masked_mean(positive_bce, positive) + _masked_mean(negative_bce, ~positive)) / 2,
        "box": _masked_mean(1 - overlap, targets.regressed).abs(),
    }
    if config.rival:  # This penalises each sample's hardest negative.
        terms["rival"] = (negative_bce * ~targets.inside).amax((1, 2)).mean()
    if "projections" in outputs:
        with_mixed, with_plain = _simsiam_similarity(outputs["predictions"], outputs["projections"])
        terms["transitive"] = _masked_mean(1 - with_mixed, present)
        terms["regulariser"] = _masked_mean(1 - with_plain, present)
        terms["absent"] = _masked_mean(1 + with_mixed, ~present)
    weighted = {name: getattr(config, name) * term for name, term in terms.items()}
    return dict(loss=torch.stack(list(weighted.values())).sum(), **weighted)


def _masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean over `mask`, or 0 if the mask is empty.

    It is scaled so that DDP's average over the processes is the mean over the global batch.
    """
    count = distributed.sum_over_processes(mask.sum()).clamp(min=1)
    return torch.where(mask, values, 0).sum() * distributed.world_size() / count


def _iou(predicted: Tensor, target: Tensor, signed: bool) -> Tensor:
    """Return each cell's IoU of two boxes given as distances from it, smoothed by adding 1."""

    def sides(distances: Tensor) -> Tensor:
        return distances[:, :2] + distances[:, 2:]

    def area(sides: Tensor) -> Tensor:
        return sides[:, 0] * sides[:, 1]

    common = sides(torch.minimum(predicted, target))
    intersection = area(common if signed else common.clamp(min=0))
    return (intersection + 1) / (area(sides(predicted)) + area(sides(target)) - intersection + 1)


def _simsiam_similarity(predictions: Tensor, projections: Tensor) -> Tensor:
    """Return SimSiam's symmetric cosine between the first row and each of the others."""
    targets = projections.detach()
    forward = F.cosine_similarity(predictions[:1], targets[1:], dim=-1)
    return (forward + F.cosine_similarity(predictions[1:], targets[:1], dim=-1)) / 2

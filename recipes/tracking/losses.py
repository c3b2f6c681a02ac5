"""What each cell should predict, and the training losses."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from recipes.tracking.config import LossConfig
from toolkit import distributed
from toolkit.distributed import sum_over_processes

_REGRESSION_RADIUS = 2
"""In cells, by Manhattan distance."""
_CENTRAL_RADIUS = 0.35
"""In box sizes, by Manhattan distance."""


class Targets(NamedTuple):
    distances: Tensor
    """`[batch, 4, rows, columns]`: signed, to the left, top, right and bottom."""
    inside: Tensor
    """`[batch, rows, columns]`, like the other two masks."""
    central: Tensor
    regressed: Tensor


def encode(boxes: Tensor, present: Tensor, cells: int, stride: int) -> Targets:
    """The targets for `[batch, 4]` boxes in crop pixels. Cell (i, j) lies at stride × (j, i)."""
    steps = torch.arange(cells, device=boxes.device)
    grid = torch.stack(torch.meshgrid(steps, steps, indexing="xy"))
    corner, sides = rearrange(boxes, "b (part xy) -> part b xy 1 1", xy=2)
    distances = torch.cat([grid * stride - corner, corner + sides - grid * stride], dim=1)
    off_centre = ((grid * stride - corner) / sides - 0.5).abs().sum(1)
    centre_cell = (corner + sides // 2) // stride
    present = present[:, None, None]
    return Targets(
        distances,
        inside=present & (distances > 0).all(1),
        central=present & (off_centre < _CENTRAL_RADIUS),
        regressed=present & ((grid - centre_cell).abs().sum(1) <= _REGRESSION_RADIUS),
    )


def tracking_losses(
    outputs: Mapping[str, Tensor], boxes: Tensor, present: Tensor, stride: int, config: LossConfig
) -> dict[str, Tensor]:
    """The weighted terms, and their sum as `loss`."""
    logits = outputs["logits"][:, 0]
    targets = encode(boxes, present, logits.shape[1], stride)
    positive = targets.inside if config.positives == "box" else targets.central
    misses, false_alarms = F.softplus(-logits), F.softplus(logits)
    overlap = _iou(outputs["distances"], targets.distances, config.signed_overlap)
    terms = {
        "score": (_mean(misses, positive) + _mean(false_alarms, ~positive)) / 2,
        "box": _mean(1 - overlap, targets.regressed).abs(),
    }
    if config.rival:
        terms["rival"] = (false_alarms * ~targets.inside).amax((1, 2)).mean()
    if "projections" in outputs:
        with_mixed, with_plain = _agreement(outputs["predictions"], outputs["projections"])
        terms["transitive"] = _mean(1 - with_mixed, present)
        terms["regulariser"] = _mean(1 - with_plain, present)
        terms["absent"] = _mean(1 + with_mixed, ~present)
    weighted = {name: getattr(config, name) * term for name, term in terms.items()}
    return {"loss": torch.stack(list(weighted.values())).sum(), **weighted}


def _mean(values: Tensor, chosen: Tensor) -> Tensor:
    """Averaged over the processes, this is the global batch's mean. Of nothing, it is 0."""
    count = sum_over_processes(chosen.sum()).clamp(min=1)
    return torch.where(chosen, values, 0).sum() * distributed.world_size() / count


def _iou(predicted: Tensor, target: Tensor, signed: bool) -> Tensor:
    def sides(distances: Tensor) -> Tensor:
        return distances[:, :2] + distances[:, 2:]

    def area(sides: Tensor) -> Tensor:
        return sides[:, 0] * sides[:, 1]

    common = sides(torch.minimum(predicted, target))
    shared = area(common if signed else common.clamp(min=0))
    return (shared + 1) / (area(sides(predicted)) + area(sides(target)) - shared + 1)


def _agreement(predictions: Tensor, projections: Tensor) -> Tensor:
    """SimSiam's symmetric cosine between the first row and each of the others."""
    fixed = projections.detach()
    forward = F.cosine_similarity(predictions[:1], fixed[1:], dim=-1)
    return (forward + F.cosine_similarity(predictions[1:], fixed[:1], dim=-1)) / 2

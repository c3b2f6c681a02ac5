"""LaMa's feature refinement (Kulshreshtha et al., 2022, arXiv 2206.13644).

A generator fills well only near its training size. So fill there first. Then, at each doubling,
adjust the features that enter its residual blocks until its fill, halved, matches the last one.
"""

import copy
import itertools
import math
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torchvision.transforms.functional import gaussian_blur
from tqdm import tqdm

from recipes.inpainting.model import InpaintingModel, generator_inputs
from recipes.inpainting.networks.layers import Halves
from recipes.inpainting.networks.shapes import GeneratorShape
from recipes.inpainting.networks.tensors import to_uint8
from recipes.inpainting.structure.maps import resize_known

MAX_PIXELS = 1_800_000
STEPS = 15
# The paper erodes by a disc of 15 pixels, for a model trained at 256.
_EROSION_RADIUS_PER_SIDE = 7 / 256
# Above this, the blocks run again in the backward pass: big-lama's would keep about 12 GB.
_RECOMPUTE_PIXELS = 400_000


def can_refine(model: InpaintingModel) -> bool:
    """Tell whether the generator has its residual blocks in `middle`, as ours does."""
    return isinstance(getattr(model.generator.generator, "middle", None), nn.Sequential)


def count_doublings(shape: tuple[int, ...], side: int) -> int:
    """Count the doublings that lead to `shape` from a scale whose shorter side is near `side`."""
    return max(round(math.log2(min(shape) / side)), 0)


def refine(model: InpaintingModel, side: int, rgb: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """Fill a uint8 image of up to `MAX_PIXELS`, with a model that was trained at `side`."""
    doublings = count_doublings(hole.shape, side)
    height, width = hole.shape
    extra = [(0, -length % (8 << doublings)) for length in hole.shape]
    rgb, hole = np.pad(rgb, [*extra, (0, 0)], "symmetric"), np.pad(hole, extra, "symmetric")
    pyramid = [
        resize_known(rgb, hole, hole.shape[0] >> level, hole.shape[1] >> level)
        for level in range(doublings, -1, -1)
    ]
    radius = round(side * _EROSION_RADIUS_PER_SIDE)
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)
    small_rgb, small_hole = pyramid[0]
    filled = model.fill(small_rgb[None], small_hole[None])[0][0]
    # A step costs four times as much at each scale, so the bar counts pixels.
    work = STEPS * sum(level_hole.size for _, level_hole in pyramid[1:])
    layout = f"refining {width}×{height}: {{percentage:3.0f}}%|{{bar}}| {{elapsed}}<{{remaining}}"
    with tqdm(total=work, bar_format=layout, leave=False, disable=None) as progress:
        for (_, last_hole), level in itertools.pairwise(pyramid):
            core = cv2.erode(last_hole.view(np.uint8), disc) > 0
            filled = _refine_scale(model, *level, filled, core, progress)
    return filled[:height, :width]


@torch.inference_mode(False)
@torch.enable_grad()
def _refine_scale(
    model: InpaintingModel,
    rgb: np.ndarray,
    hole: np.ndarray,
    last_fill: np.ndarray,
    core: np.ndarray,
    progress: tqdm,
) -> np.ndarray:
    """Fill `hole`, matching `last_fill` within `core`. Those two are of half the size."""
    generator = _plain_copy(model.generator)
    blocks = _BlocksOnFreeFeatures(generator.generator.middle, hole.size > _RECOMPUTE_PIXELS)
    generator.generator.middle = blocks
    device = next(generator.parameters()).device
    maps = {"image": rgb[..., :3], "mask": hole, "target": last_fill[..., :3], "core": core}
    batch = generator_inputs(model.config, device, **{key: maps[key][None] for key in maps})
    if model.restorer:
        batch["structure"] = model.restorer.restore(rgb[None], hole[None])

    prediction = generator(batch)
    optimizer = torch.optim.Adam(blocks.features, _learning_rate(model.config.generator))
    for _ in range(STEPS):
        blurred = gaussian_blur(prediction, [5, 5], [1, 1])
        halved = F.interpolate(blurred, core.shape, mode="bilinear")
        loss = _l1_within(1 - batch["mask"], prediction, batch["image"])
        loss = loss + _l1_within(batch["core"], halved, batch["target"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        prediction = generator(batch)
        progress.update(hole.size)
    filled = np.dstack([to_uint8(prediction.detach())[0], rgb[..., 3:]])
    return np.where(hole[..., None], filled, rgb)


def _plain_copy(generator: nn.Module) -> Any:
    """Return a copy without the widened convolutions, which suit passes with no gradient."""
    generator = copy.deepcopy(generator)
    for module in generator.modules():
        if isinstance(module, nn.Conv2d):
            vars(module).pop("forward", None)
    return generator


def _learning_rate(shape: GeneratorShape) -> float:
    """Return the paper's 0.002 for big-lama, and more for a smaller network, which needs it."""
    times_smaller = (64 * 18) / (shape.width * shape.blocks)
    return min(0.002 * times_smaller, 0.1)


def _l1_within(mask: Tensor, prediction: Tensor, target: Tensor) -> Tensor:
    # A thin hole erodes to nothing, and then has no error.
    errors = (prediction - target).abs().mean(1, keepdim=True)
    return (errors * mask).sum() / mask.sum().clamp(min=1)


class _BlocksOnFreeFeatures(nn.Module):
    """The residual blocks. Their first input becomes `features`, which replace every later one."""

    def __init__(self, blocks: nn.Sequential, recomputes: bool) -> None:
        super().__init__()
        self.blocks, self.recomputes = blocks, recomputes
        self.features: list[Tensor] = []

    def forward(self, halves: Halves) -> Halves:
        self.features = self.features or [half.detach().requires_grad_() for half in halves]
        maps: Any = tuple(self.features)
        for block in self.blocks:
            maps = checkpoint(block, maps, use_reentrant=False) if self.recomputes else block(maps)
        return maps

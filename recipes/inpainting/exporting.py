"""An inpainter as a model folder, or its generator as an ONNX file."""

import dataclasses
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from recipes.inpainting.config import FtrConfig, Masks, Sketches, Stages
from recipes.inpainting.inpainter import open_model
from recipes.inpainting.masks import generate_hole, resize_hole
from recipes.inpainting.model import painter_inputs
from recipes.inpainting.networks.fourier import FourierUnit
from recipes.inpainting.networks.painter import Painter
from toolkit import logger
from toolkit.checkpoint import SavedModel, export_folder, export_onnx

# The first is traced. The others check smaller, odd and non-square maps in the Fourier units.
_CHECKED_SIZES = ((200, 264), (64, 64), (45, 83))
_CARD = """---
library_name: steadyloop
pipeline_tag: image-to-image
tags: [inpainting, {tag}]
---

# {name} inpainting model

A generator of {parameters:,} parameters, {origin}.

```python
from recipes.inpainting import Inpainter

Inpainter("THIS_FOLDER_OR_ITS_HUB_ID")("photo.jpg", "mask.png").save("filled.png")
```

White in the mask is the hole. The model invents what it paints there. Weights stay under the terms
of the data and the weights that they were made from.

## Credit

- Suvorov et al., *Resolution-robust Large Mask Inpainting with Fourier Convolutions*, WACV 2022.
- Dong, Cao and Fu, *Incremental Transformer Structure Enhanced Image Inpainting with Masking
  Positional Encoding*, CVPR 2022.
"""


def to_folder(source: SavedModel | Path, out: Path) -> None:
    model, given = open_model(source, {})
    generator = given["generator"]
    origin = "converted from a checkpoint of the original program"
    if generator.config:
        origin = f"trained with Steadyloop to step {generator.step:,} at {model.config.size} pixels"
    name = "LaMa" if model.config.lama else "ZITS"
    parameters = sum(one.numel() for one in model.painter.parameters())
    card = _CARD.format(name=name, tag=name.lower(), parameters=parameters, origin=origin)
    export_folder(out, _without_paths(model.config), model.parts(), card, generator.step)
    logger.info(f"wrote {out}")


def _without_paths(config: FtrConfig) -> FtrConfig:
    """Those of this recipe's own settings, beyond the shared ones that every export drops."""
    detector = "detector.safetensors" if config.sketches.detector and not config.lama else None
    return dataclasses.replace(
        config,
        val_masks=None,
        average=0.0,
        masks=Masks(config.masks.style),
        sketches=Sketches(config.sketches.sigma, config.sketches.sigma_512, detector),
        losses=dataclasses.replace(
            config.losses, perceptual_network=Path(config.losses.perceptual_network).name
        ),
        stages=Stages(),
    )


class _Graph(nn.Module):
    """The painter with padding before it and compositing after, for any side from 24 up."""

    def __init__(self, painter: Painter) -> None:
        super().__init__()
        self.painter = painter
        for module in painter.modules():
            if isinstance(module, FourierUnit):
                module.by_products = True

    def forward(self, *maps: Tensor) -> Tensor:
        image, mask = maps[:2]
        height, width = image.shape[-2:]
        padded = (
            one.index_select(2, _mirrored(height)).index_select(3, _mirrored(width)) for one in maps
        )
        names = ("image", "mask", "sketch", "distance", "direction")
        prediction = self.painter(dict(zip(names, padded, strict=False)))
        prediction = prediction.index_select(2, torch.arange(height)).index_select(
            3, torch.arange(width)
        )
        return mask * prediction + (1 - mask) * image


def _mirrored(length: int) -> Tensor:
    places = torch.arange((length + 7) // 8 * 8)
    return torch.minimum(places, 2 * length - 1 - places)


def _example(config: FtrConfig, height: int, width: int) -> dict[str, Tensor]:
    rng = np.random.default_rng(0)
    hole = resize_hole(generate_hole("thick", 256, rng), height, width)
    maps = {"image": rng.integers(256, size=(height, width, 3), dtype=np.uint8), "mask": hole}
    if not config.lama:
        maps["sketch"] = (rng.random((height, width, 2)) < 0.1).astype(np.uint8) * 255
    batch = {name: one[None] for name, one in maps.items()}
    return painter_inputs(config, torch.device("cpu"), **batch)


def to_onnx(source: SavedModel | Path, out: Path) -> None:
    model, _ = open_model(source, {}, whole=False)
    examples = [_example(model.config, *size) for size in _CHECKED_SIZES]
    free = {2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}
    shapes = (tuple(free for _ in examples[0]),)
    difference = export_onnx(out, _Graph(model.painter), examples, ["filled"], shapes)
    sizes = ", ".join(f"{width}×{height}" for height, width in _CHECKED_SIZES)
    logger.info(f"wrote {out}; onnxruntime is within {difference:.1g} of PyTorch at {sizes}")

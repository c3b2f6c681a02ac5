"""Exporting an inpainter as a model folder, or its generator as an ONNX file."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recipes.inpainting.config import FtrConfig, Masks
from recipes.inpainting.data.masks import generate_hole, resize_hole
from recipes.inpainting.loading import load_model
from recipes.inpainting.model import InpaintingModel, generator_inputs
from recipes.inpainting.networks.optimizations import use_real_fourier_transforms
from toolkit import UserError, logger
from toolkit.checkpoint import SavedModel, export_folder, export_onnx

# The first is traced. The others check smaller, odd and non-square maps in the Fourier units.
_CHECKED_SIZES = ((200, 264), (64, 64), (45, 83))
_ZITS_INPUTS = """\
ZITS also takes sketch, distance and direction, which the MODEL that you exported computes:
  from recipes.inpainting import Inpainter
  inputs = Inpainter("MODEL").onnx_inputs("photo.png", "mask.png")
  (filled,) = onnxruntime.InferenceSession({out!r}).run(None, inputs)"""
_CARD = """---
library_name: steadyloop
pipeline_tag: image-to-image
tags: [inpainting, {tag}]
---

# {name} inpainting model

A generator of {parameters:,} parameters, {origin}.

```python
from recipes.inpainting import Inpainter

inpainter = Inpainter.load("THIS_FOLDER_OR_HUB_ID"{options})
inpainter("photo.jpg", "mask.png").save("filled.png")
```

White in the mask is the hole. The model invents what it paints there. Weights stay under the terms
of the data and the weights that they were made from.

## Credit

- Suvorov et al., *Resolution-robust Large Mask Inpainting with Fourier Convolutions*, WACV 2022.
- Dong, Cao and Fu, *Incremental Transformer Structure Enhanced Image Inpainting with Masking
  Positional Encoding*, CVPR 2022.
"""


def export(
    model: SavedModel | Path,
    out: Path,
    generator_factory: str | None = None,
    *,
    overwrite: bool = False,
) -> None:
    """Write an ONNX file if `out` ends in .onnx, and otherwise a model folder."""
    is_onnx = out.suffix.lower() == ".onnx"
    loaded, _ = load_model(model, {}, generator_factory, needs_restorer=not is_onnx)
    if is_onnx:
        _to_onnx(loaded, out, source=model, overwrite=overwrite)
        return
    # The export has no EMA beside its weights, and no mask files to share out.
    config = dataclasses.replace(
        loaded.config, ema_decay=0.0, masks=Masks(loaded.config.masks.style)
    )
    card, keep = _card(loaded, model), ["generator.factory"]
    export_folder(
        out, config, loaded.networks(), card, source=model, keep=keep, overwrite=overwrite
    )


def _card(model: InpaintingModel, source: SavedModel | Path) -> str:
    origin = f"trained at {model.config.size} pixels"
    if isinstance(source, Path):
        origin = "converted from a checkpoint of the original program"
    name = "LaMa" if model.config.lama else "ZITS"
    parameters = sum(parameter.numel() for parameter in model.generator.parameters())
    factory = model.config.generator.factory
    options = f", generator_factory={factory!r}" if factory else ""
    return _CARD.format(
        name=name, tag=name.lower(), parameters=parameters, origin=origin, options=options
    )


class _OnnxGenerator(nn.Module):
    """The generator with padding before it and compositing after, for any side from 24 up."""

    def __init__(self, generator: nn.Module) -> None:
        super().__init__()
        self.generator = generator
        use_real_fourier_transforms(generator)

    def forward(self, *maps: Tensor) -> Tensor:
        image, mask = maps[:2]
        height, width = image.shape[-2:]
        rows, columns = _mirrored(height), _mirrored(width)
        padded = (tensor.index_select(2, rows).index_select(3, columns) for tensor in maps)
        names = ("image", "mask", "structure", "distance", "direction")
        prediction = self.generator(dict(zip(names, padded, strict=False)))
        prediction = prediction.index_select(2, torch.arange(height))
        prediction = prediction.index_select(3, torch.arange(width))
        return mask * prediction + (1 - mask) * image


def _mirrored(length: int) -> Tensor:
    """Return the indices that pad an axis to a multiple of 8, by mirroring its end."""
    places = torch.arange((length + 7) // 8 * 8)
    return torch.minimum(places, 2 * length - 1 - places)


def _example(config: FtrConfig, height: int, width: int) -> dict[str, Tensor]:
    rng = np.random.default_rng(0)
    hole = resize_hole(generate_hole("thick", 256, rng), height, width)
    maps = {"image": rng.integers(256, size=(height, width, 3), dtype=np.uint8), "mask": hole}
    if not config.lama:
        maps["structure"] = (rng.random((height, width, 2)) < 0.1).astype(np.uint8) * 255
    batch = {name: array[None] for name, array in maps.items()}
    inputs = generator_inputs(config, torch.device("cpu"), **batch)
    # The ONNX file's documented name for the structure maps is `sketch`.
    return {name.replace("structure", "sketch"): tensor for name, tensor in inputs.items()}


def _to_onnx(model: InpaintingModel, out: Path, **options: Any) -> None:
    examples = [_example(model.config, *size) for size in _CHECKED_SIZES]
    axes = {name: {2: "height", 3: "width"} for name in (*examples[0], "filled")}
    try:
        graph = _OnnxGenerator(model.generator)
        export_onnx(out, graph, examples, ["filled"], dynamic_axes=axes, **options)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).splitlines()[0]
        raise UserError(f"this generator cannot be written as ONNX: {cause}") from None
    if model.restorer:
        logger.info(_ZITS_INPUTS.format(out=str(out)))

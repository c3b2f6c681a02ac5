"""Exporting a model as a folder with a model card, or as ONNX that is checked against PyTorch."""

from pathlib import Path
from typing import Any

import torch

from recipes.volumes.config import Config
from recipes.volumes.loading import load_network
from recipes.volumes.networks.network import Network
from toolkit.checkpoint import SavedModel, export_folder, export_onnx

_CARD = """\
---
library_name: steadyloop
pipeline_tag: image-segmentation
tags: [medical, 3d]
---

# {kind} 3-D segmenter

It takes scans with {channels} channel(s), and writes these label values:

{labels}

```
steadyloop segment THIS_FOLDER scan.nii.gz -o labels.nii.gz
```

The method is from Zhou et al., "Token Sparsification for Faster Medical Image Segmentation",
IPMI 2023. This model is for research, and is not a medical device.
"""


def export(model: SavedModel | Path, out: Path, *, overwrite: bool = False) -> None:
    """Export a saved model, or one of the original's checkpoints."""
    export_network(*load_network(model), out, source=model, overwrite=overwrite)


def export_network(network: Network, config: Config, out: Path, **options: Any) -> None:
    """Write ONNX if `out` ends in .onnx, and otherwise a model folder."""
    if out.suffix.lower() == ".onnx":
        generator, shape = torch.Generator().manual_seed(0), (config.channels, *config.model.window)
        examples = [{"image": torch.randn(batch, *shape, generator=generator)} for batch in (2, 1)]
        shapes = {"image": {0: torch.export.Dim.DYNAMIC}}
        export_onnx(out, network, examples, ["logits"], shapes, **options)
        return
    card = _CARD.format(
        kind="Token-sparse" if config.model.is_sparse else "Dense",
        channels=config.channels,
        labels="\n".join(f"    {value}: {name!r}" for name, value in config.labels.items()),
    )
    export_folder(out, config, {"model": network}, card, keep=["labels", "regions"], **options)

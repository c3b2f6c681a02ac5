"""A model folder with its card, or the network as checked ONNX."""

from pathlib import Path

import torch

from recipes.volumes.config import Config
from recipes.volumes.networks.network import Network
from toolkit import logger
from toolkit.checkpoint import export_folder, export_onnx

_CARD = """\
---
library_name: steadyloop
pipeline_tag: image-segmentation
tags: [medical, 3d]
---

# {kind} 3-D segmenter

It takes NIfTI scans with {channels} channel(s), and writes these label values:

{labels}

```
steadyloop segment THIS_FOLDER scan.nii.gz -o labels.nii.gz
```

The method is from Zhou et al., "Token Sparsification for Faster Medical Image Segmentation",
IPMI 2023. This model is for research, and is not a medical device.
"""


def export_network(network: Network, config: Config, out: Path, step: int = 0) -> None:
    if out.suffix.lower() == ".onnx":
        generator = torch.Generator().manual_seed(0)
        examples = [
            {
                "image": torch.randn(
                    batch, config.channels, *config.model.window, generator=generator
                )
            }
            for batch in (2, 1)
        ]
        shapes = {"image": {0: torch.export.Dim.DYNAMIC}}
        difference = export_onnx(out, network, examples, ["logits"], shapes)
        logger.info(f"wrote {out}; onnxruntime agrees with PyTorch to {difference:.1g}")
        return
    card = _CARD.format(
        kind="Token-sparse" if config.model.is_sparse else "Dense",
        channels=config.channels,
        labels="\n".join(f"    {value}: {name!r}" for name, value in config.labels.items()),
    )
    export_folder(out, config, {"model": network}, card, step)
    logger.info(f"wrote {out}")

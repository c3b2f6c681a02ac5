"""A model folder with its card, or the network as checked ONNX."""

from pathlib import Path

import torch
from torch import Tensor, nn

from recipes.tracking.config import Config
from recipes.tracking.loading import load_network
from recipes.tracking.networks.siamabc import SiamABC, crop_sides
from toolkit import logger
from toolkit.checkpoint import SavedModel, export_folder, export_onnx

_CARD = """\
---
library_name: steadyloop
tags: [object-tracking, video]
---

# SiamABC tracker

It follows one target through a video, from its box in the first frame. The backbone is
`{model.backbone}`, with templates of {model.template_size} pixels and search regions of \
{model.search_size}.

```
steadyloop track THIS_FOLDER video.mp4 --box X,Y,W,H -o tracked/
```

The method is from Zaveri, Patel, Gu and Doretto, WACV 2025 (arXiv:2411.18855).
"""


class _Graph(nn.Module):
    """Crops in, and each cell's score and distances out."""

    def __init__(self, network: SiamABC, adaptation: float) -> None:
        super().__init__()
        self.network, self.adaptation = network, adaptation

    def forward(self, *crops: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.network(*crops, adaptation=self.adaptation)
        return outputs["logits"].sigmoid(), outputs["distances"]


def export(model: SavedModel | Path, out: Path) -> None:
    network, config = load_network(model)
    if out.suffix.lower() == ".onnx":
        graph = _Graph(network, config.tracker.adaptation)
        examples = [_random_crops(config, seed) for seed in range(2)]
        difference = export_onnx(out, graph, examples, ["scores", "distances"])
        logger.info(f"wrote {out}; onnxruntime agrees with PyTorch to {difference:.1g}")
        return
    step = model.manifest["step"] if isinstance(model, SavedModel) else 0
    export_folder(out, config, {"model": network}, _CARD.format(model=config.model), step)
    logger.info(f"wrote {out}")


def _random_crops(config: Config, seed: int) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return {
        name: torch.randint(256, (1, side, side, 3), generator=generator, dtype=torch.uint8)
        for name, side in crop_sides(config.model).items()
    }

"""Exporting a trained tracker: a model folder with its card, or the network as ONNX."""

from pathlib import Path

from torch import Tensor, nn

from recipes.tracking.loading import load_network
from recipes.tracking.networks.siamabc import SiamABC, random_crops
from toolkit.checkpoint import SavedModel, export_folder, export_onnx

_CARD = """\
---
library_name: steadyloop
tags: [object-tracking, video]
---

# {name} tracker

It tracks one target through a video, from its box in the first frame. The backbone is
`{model.backbone}`, with templates of {model.template_size} pixels and search regions of \
{model.search_size}.

```
steadyloop track THIS_FOLDER video.mp4 --box X,Y,W,H -o tracked/
```

The method is from {paper}.
"""
_CREDITS = {
    "siamabc": ("SiamABC", "Zaveri, Patel, Gu and Doretto, WACV 2025 (arXiv:2411.18855)"),
    "fear": ("FEAR", "Borsuk et al., ECCV 2022 (arXiv:2112.07957), whose weights are MIT-licensed"),
}


class _OnnxModel(nn.Module):
    """The network as exported: from crops to scores and distances, with adaptation built in."""

    def __init__(self, network: SiamABC, adaptation: float) -> None:
        super().__init__()
        self.network, self.adaptation = network, adaptation

    def forward(self, *crops: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.network(*crops, adaptation=self.adaptation)
        return outputs["logits"].sigmoid(), outputs["distances"]


def export(model: SavedModel | Path, out: Path, *, overwrite: bool = False) -> None:
    """Write a model folder, or ONNX checked against PyTorch if `out` ends in .onnx."""
    network, config = load_network(model)
    if out.suffix.lower() == ".onnx":
        graph = _OnnxModel(network, config.tracker.adaptation)
        examples = [random_crops(config.model, 1, seed) for seed in range(2)]
        export_onnx(
            out, graph, examples, ["scores", "distances"], source=model, overwrite=overwrite
        )
        return
    name, paper = _CREDITS[config.model.architecture]
    card, keep = _CARD.format(model=config.model, name=name, paper=paper), ["model.backbone"]
    export_folder(
        out, config, {"model": network}, card, source=model, keep=keep, overwrite=overwrite
    )

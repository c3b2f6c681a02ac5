"""Optimisations for speed, applied to the network from outside. `--plain` turns them off."""

import io
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import onnxruntime
import torch
from timm.models.resnet import Bottleneck
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse

from recipes.tracking.config import PUBLISHED_BACKBONES, TrackerConfig
from recipes.tracking.networks.backbones import (
    ConvNorm,
    FBNet,
    InvertedResidual,
    ResNet50,
    TimmBackbone,
)
from recipes.tracking.networks.heads import Heads, MixedFiltration
from recipes.tracking.networks.siamabc import SiamABC, random_crops
from toolkit.performance import Performance

Track = Callable[[Tensor, Tensor | None, Tensor, float], tuple[Tensor, ...]]
"""`SiamABC.track`, or an equivalent."""

_KNOWN_LAYERS = {nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.MaxPool2d, nn.Identity, nn.Sequential}
_KNOWN_BLOCKS = {FBNet, ConvNorm, InvertedResidual, ResNet50, Bottleneck}


def optimize(model: SiamABC, performance: Performance) -> SiamABC:
    """Move the model to its device, and compile its regions for training."""
    performance.place(model)
    performance.compile_regions(model, FBNet, ResNet50, TimmBackbone, Heads, MixedFiltration)
    return model


def optimize_for_inference(model: SiamABC, performance: Performance) -> SiamABC:
    """Fold the backbone's batch norms into its convolutions. The model can then no longer train.

    Folding traces the backbone's code, so it follows an edited `forward`. A backbone with an
    unknown layer, or with code that cannot be traced, stays as it is.
    """
    model.eval()
    if not performance.plain and all(map(_is_known, model.encoder.modules())):
        with suppress(RuntimeError, TypeError, ValueError):  # torch.fx raises these in tracing.
            model.encoder = fuse(model.encoder, inplace=True)  # type: ignore[assignment]
    return performance.place(model)


def _is_known(module: nn.Module) -> bool:
    """Tell whether folding is safe. It could lose a subclass, a hook or a replaced `forward`."""
    is_altered = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return type(module) in _KNOWN_LAYERS | _KNOWN_BLOCKS and not is_altered


def track_on_cpu(network: SiamABC, config: TrackerConfig, performance: Performance) -> Track:
    """Return `network.track`, run by onnxruntime on a CPU, for the published backbones.

    The graph is traced from the network as it is now, so it follows edits. Code that cannot be
    traced, such as a branch on a tensor's values, stays in PyTorch.
    """
    is_on_cpu = performance.device.type == "cpu" and not performance.plain
    if is_on_cpu and network.config.backbone in PUBLISHED_BACKBONES:
        with suppress(Exception):  # The exporter's and onnxruntime's errors share no base class.
            return _OnnxTrack(network, config)
    return network.track


class _OneSearch(nn.Module):
    def __init__(self, network: SiamABC, adaptation: float) -> None:
        super().__init__()
        self.network, self.adaptation = network, adaptation

    def forward(self, templates: Tensor, search: Tensor, dynamic: Tensor | None = None) -> tuple:
        return self.network.track(templates, dynamic, search, self.adaptation)


class _OnnxTrack:
    """`SiamABC.track` in onnxruntime, a search crop at a time, with the adaptation built in."""

    @torch.no_grad()
    def __init__(self, network: SiamABC, config: TrackerConfig) -> None:
        crops = random_crops(network.config, 1)
        template, _, _, *dynamic = network.embed(*crops.values())
        inputs = (template.repeat(2 if config.anchor else 1, 1, 1, 1), crops["search"], *dynamic)
        graph = _OneSearch(network, config.adaptation).eval()
        file: Any = io.BytesIO()
        self._names = ["templates", "search", "dynamic"][: len(inputs)]
        # The tracing exporter takes a second, where the newer one would add ten to each launch.
        with warnings.catch_warnings(action="ignore"):
            warnings.simplefilter("error", torch.jit.TracerWarning)
            torch.onnx.export(graph, inputs, file, input_names=self._names, dynamo=False)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        self.session = onnxruntime.InferenceSession(
            file.getvalue(),
            options,
            providers=["CPUExecutionProvider"],
            disabled_optimizers=["EliminateIdentity"],  # It loses weights that equal others.
        )

    def __call__(
        self, templates: Tensor, dynamic: Tensor | None, searches: Tensor, _: float
    ) -> tuple[Tensor, ...]:
        count, outputs = len(searches), []
        batches = [x.numpy() for x in (templates, searches, dynamic) if x is not None]
        for index in range(count):
            feed = {name: x[index::count] for name, x in zip(self._names, batches, strict=True)}
            outputs.append(self.session.run(None, feed))
        stacked = (np.stack(parts, axis=1) for parts in zip(*outputs, strict=True))
        return tuple(torch.from_numpy(batch).flatten(0, 1) for batch in stacked)

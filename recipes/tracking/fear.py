"""FEAR-XS's published weights (Borsuk et al., ECCV 2022), whose batch norms are folded in."""

from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from recipes.tracking.compat.coreml import read_convolutions
from recipes.tracking.networks.siamabc import SiamABC
from toolkit import evaluating, require
from toolkit.checkpoint import Weights
from toolkit.data import built_in_photos

_HEADS_IN_FILE_ORDER = (
    *("cls_encode", "reg_encode", "cls_dw", "reg_dw"),
    *("bbox_tower", "bbox_pred", "cls_tower", "cls_pred"),
)


@torch.no_grad()
def read_weights(path: Path, network: SiamABC) -> Weights:
    """Fill a new FEAR network from the Core ML file. Its batch norms become the identity."""
    heads = map(network.connect_model.get_submodule, _HEADS_IN_FILE_ORDER)
    layers = list(nn.Sequential(network.encoder, network.neck, *heads).modules())
    stored = read_convolutions(path)
    # A convolution without a bias of its own has it in the batch norm that follows.
    places = [
        (layer.weight, layer.bias if layer.bias is not None else getattr(after, "bias", None))
        for layer, after in pairwise([*layers, None])
        if isinstance(layer, nn.Conv2d)
    ]
    expected = [(weight.numel(), 0 if bias is None else len(bias)) for weight, bias in places]
    sizes = [(len(weight), len(bias)) for weight, bias in stored]
    require(sizes == expected, f"{path} is a Core ML model, but not FEAR-XS")
    for norm in layers:
        if isinstance(norm, nn.BatchNorm2d):
            norm.reset_parameters()
            norm.weight.fill_((1 + norm.eps) ** 0.5)
    for parameters, values in zip(places, stored, strict=True):
        for parameter, flat in zip(parameters, values, strict=True):
            if parameter is not None:
                parameter.copy_(flat.view(parameter.shape))
    network.connect_model.bias.zero_()
    return network.state_dict()


@torch.no_grad()
def unfold_norms(network: SiamABC) -> None:
    """Give the backbone's and the neck's batch norms real statistics, with the same outputs.

    Left as the identity, they would standardise the features in training, and so spoil them.
    """

    def measure(norm: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        variance, mean = torch.var_mean(inputs[0], (0, 2, 3))
        norm.weight *= ((variance + norm.eps) / (norm.running_var + norm.eps)).sqrt()
        norm.bias[:] = output.mean((0, 2, 3))
        norm.running_mean[:], norm.running_var[:] = mean, variance

    photos, side = built_in_photos(), network.config.search_size
    crops = [cv2.resize(photos[index].rgb(), (side, side)) for index in range(len(photos))]
    layers = nn.Sequential(network.encoder, network.neck).modules()
    with ExitStack() as hooks, evaluating(network):
        for norm in layers:
            if isinstance(norm, nn.BatchNorm2d):
                hooks.enter_context(norm.register_forward_hook(measure))
        network.embed(torch.from_numpy(np.stack(crops)))

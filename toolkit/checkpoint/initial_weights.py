"""Loading `--init` into a recipe's networks."""

from collections.abc import Mapping

import torch
from torch import nn

from toolkit.checkpoint.models import SavedModel, find_model
from toolkit.checkpoint.networks import Network
from toolkit.checkpoint.weights import load_weights, read_weights_file
from toolkit.errors import require


def load_initial_weights(init: str, networks: Mapping[str, nn.Module]) -> None:
    source = find_model(init)
    for name, module in networks.items():
        if isinstance(source, SavedModel):
            require(name in source, f"{source.folder} holds no {name} weights")
            Network(module).load(source.folder / f"{name}.safetensors")
            continue
        content = read_weights_file(source / f"{name}.safetensors" if source.is_dir() else source)
        nested = (content.get(key) for key in (name, "state_dict"))
        weights = next((part for part in nested if isinstance(part, dict)), content)
        require(
            all(map(torch.is_tensor, weights.values())),
            f"{source} holds no state dict, at its top or under {name!r} or 'state_dict'",
        )
        # Other programs save a tied weight once too.
        ties = Network(module).ties()
        tied = {key: weights[first] for key, first in ties.items() if first in weights}
        load_weights(module, tied | weights, source)

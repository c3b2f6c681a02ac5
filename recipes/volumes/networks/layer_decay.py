"""Layer-wise learning-rate decay: encoder layers nearer the input learn more slowly."""

import re
from collections import defaultdict

from torch import nn

from recipes.volumes.config import Config

_EMBEDDINGS = ("encoder.cls_token", "encoder.pos_embed")


def parameter_groups(network: nn.Module, config: Config) -> list[dict]:
    """Optimiser groups, each with its weight decay and `rate_scale`, a factor on the learning rate.

    Biases, norms and embeddings get no weight decay. Checkpoints store the key `rate_scale`.
    """
    groups: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in network.named_parameters():
        decays = parameter.ndim > 1 and name not in _EMBEDDINGS
        scale = config.layer_decay ** _layers_above(name, config.model.depth)
        groups[scale, config.weight_decay * decays].append(parameter)
    return [
        {"params": parameters, "rate_scale": scale, "weight_decay": decay}
        for (scale, decay), parameters in groups.items()
    ]


def _layers_above(name: str, depth: int) -> int:
    if name.startswith((*_EMBEDDINGS, "encoder.patch_embed")):
        return depth + 1
    block = re.match(r"encoder\.blocks\.(\d+)", name)
    return depth - int(block[1]) if block else 0

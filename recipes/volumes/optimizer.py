"""AdamW with rates that fall towards the encoder's first block."""

import re
from collections import defaultdict

import torch
from torch import nn

from recipes.volumes.config import Config

_EMBEDDINGS = ("encoder.cls_token", "encoder.pos_embed")


def build_optimizer(network: nn.Module, config: Config) -> torch.optim.AdamW:
    """Each parameter group has a `rate_scale`, its share of the scheduled rate."""
    groups: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in network.named_parameters():
        decays = parameter.ndim > 1 and name not in _EMBEDDINGS
        scale = config.layer_decay ** _layers_above(name, config.model.depth)
        groups[scale, config.weight_decay * decays].append(parameter)
    return torch.optim.AdamW(
        [
            {"params": parameters, "rate_scale": scale, "weight_decay": decay}
            for (scale, decay), parameters in groups.items()
        ],
        betas=(0.9, 0.95),
    )


def group_rates(optimizer: torch.optim.Optimizer, rate: float) -> list[float]:
    return [rate * group["rate_scale"] for group in optimizer.param_groups]


def _layers_above(name: str, depth: int) -> int:
    if name.startswith((*_EMBEDDINGS, "encoder.patch_embed")):
        return depth + 1
    block = re.match(r"encoder\.blocks\.(\d+)", name)
    return depth - int(block[1]) if block else 0

"""The original project's checkpoints, which hold weights under its names and no settings."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from toolkit import load_config, require
from toolkit.checkpoint import Weights, read_weights_file

_RENAMES = {
    r"^module\.": "",
    r"patch_embed\.proj": "patch_embed",
    r"mlp\.fc1": "mlp.0",
    r"mlp\.fc2": "mlp.2",
    r"score_predictor_list": "scorers",
    r"mid_norm_list": "exit_norms",
    r"^completion_net(\.completion)?": "completion",
    r"pre_linear_list": "in_linears",
    r"^decoder\.out\.conv\.conv": "decoder.out",
    **{rf"^decoder\.encoder{n + 1}(\.layer)?": f"decoder.skips.{n}" for n in range(4)},
    **{rf"^decoder\.decoder{n + 2}": f"decoder.ups.{n}" for n in range(4)},
}


def renamed(key: str) -> str:
    """Return this recipe's state-dict key for one of the original's."""
    for old, new in _RENAMES.items():
        key = re.sub(old, new, key)
    return key


def read_original(path: Path) -> Weights:
    """Read a checkpoint's weights, under this recipe's state-dict keys."""
    require(path.is_file(), f"{path} is neither a run, an exported model nor a checkpoint file")
    content = read_weights_file(path)
    state = content.get("state_dict", content.get("model", content))
    items = state.items() if isinstance(state, Mapping) else ()
    return {renamed(str(key)): value for key, value in items if isinstance(value, Tensor)}


def is_segmenter(weights: Weights) -> bool:
    return {"encoder.pos_embed", "decoder.out.weight"} <= weights.keys()


def without_unused(weights: Weights, share_scorer: bool) -> Weights:
    """Drop the tensors that the original saves but never uses in its forward pass."""

    def is_unused(key: str, tensor: Tensor) -> bool:
        is_spare_scorer = share_scorer and re.match(r"encoder\.scorers\.[1-9]", key)
        is_identity_shortcut = ".conv3." in key and tensor.shape[0] == tensor.shape[1]
        return bool(key == "encoder.policy" or is_spare_scorer or is_identity_shortcut)

    return {key: tensor for key, tensor in weights.items() if not is_unused(key, tensor)}


def with_original_regions(config: Any) -> Any:
    """Correct a BraTS `Config`: the original's third output learnt label 2, not ET's label 3."""
    if config.regions != load_config(type(config), "brats").regions:
        return config
    regions = {name: values for name, values in config.regions.items() if name != "ET"}
    return dataclasses.replace(config, regions={**regions, "non_enhancing": (2,)})

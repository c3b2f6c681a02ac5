"""The original project's checkpoints, which hold weights under its names and no settings."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from recipes.volumes.config import Config, ModelConfig
from recipes.volumes.networks.network import Network
from recipes.volumes.targets import Targets
from toolkit import UserError, load_config, logger, require
from toolkit.checkpoint import Weights, read_weights_file

_PUBLISHED = ("btcv", "btcv_dense", "brats", "brats_dense")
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
    for old, new in _RENAMES.items():
        key = re.sub(old, new, key)
    return key


def read_original(path: Path) -> Weights:
    """A checkpoint's weights under our names."""
    require(path.is_file(), f"{path} is neither a run, an exported model nor a checkpoint file")
    content = read_weights_file(path)
    state = content.get("state_dict", content.get("model", content))
    items = state.items() if isinstance(state, Mapping) else ()
    return {renamed(str(key)): value for key, value in items if isinstance(value, Tensor)}


def is_segmenter(weights: Weights) -> bool:
    return {"encoder.pos_embed", "decoder.out.weight"} <= weights.keys()


def without_unused(weights: Weights, config: ModelConfig) -> Weights:
    """Drop what the original stores and never reads."""

    def is_unused(key: str, tensor: Tensor) -> bool:
        is_spare_scorer = config.share_scorer and re.match(r"encoder\.scorers\.[1-9]", key)
        is_identity_shortcut = ".conv3." in key and tensor.shape[0] == tensor.shape[1]
        return bool(key == "encoder.policy" or is_spare_scorer or is_identity_shortcut)

    return {key: tensor for key, tensor in weights.items() if not is_unused(key, tensor)}


def published_config(weights: Weights, path: Path) -> Config:
    """The paper's settings for a checkpoint with exactly the shapes of one of its models."""
    for name in _PUBLISHED:
        config = load_config(Config, name)
        with torch.device("meta"):
            expected = Network(config.model, config.channels, Targets(config).outputs).state_dict()
        if _shapes(without_unused(weights, config.model)) == _shapes(expected):
            logger.warning(
                f"{path} holds no settings, so the paper's are assumed: the {name} preset"
            )
            return config
    raise UserError(
        f"{path} holds no settings and is none of the paper's models; "
        "give the YAML file that it was trained with to `segment -c` or to Segmenter.load"
    )


def as_trained(config: Config) -> Config:
    """The original's third BraTS output learnt label 2, which is not the enhancing tumour."""
    if config.regions != load_config(Config, "brats").regions:
        return config
    regions = {name: values for name, values in config.regions.items() if name != "ET"}
    return dataclasses.replace(config, regions={**regions, "non_enhancing": (2,)})


def _shapes(weights: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in weights.items()}

"""Opening a trained network: one of ours, or one of the original project's checkpoints."""

from dataclasses import replace
from pathlib import Path

from torch import Tensor

from recipes.tracking.config import Config
from recipes.tracking.networks.backbones import load_imagenet
from recipes.tracking.networks.siamabc import PROJECTOR_KEYS, SiamABC
from toolkit import load_config, logger, require
from toolkit.checkpoint import (
    SavedModel,
    Weights,
    find_model,
    load_weights,
    read_weights_file,
    tested_init,
)


def load_network(model: SavedModel | Path) -> tuple[SiamABC, Config]:
    """In eval mode, and without the projector that only training needs."""
    config, weights = read_model(model)
    config.model = replace(config.model, projector_width=0)
    network = SiamABC(config.model)
    load_weights(network, _without_projector(weights), getattr(model, "folder", model))
    return network.eval(), config


def with_tested_model(config: Config) -> Config:
    """Weights that are tested through `init` bring their own `model` settings."""
    if not (model := tested_init(config)):
        return config
    theirs, _ = read_model(model)
    return replace(config, model=replace(theirs.model, projector_width=0))


def initialise(network: SiamABC, config: Config) -> None:
    """A new run's weights: those of `init`, or else ImageNet's for the backbone if asked."""
    if config.init:
        _, weights = read_model(find_model(config.init))
        # Published files have no projector, and it then starts afresh.
        own = {key: one for key, one in network.state_dict().items() if _is_projector(key)}
        load_weights(network, own | weights if own else _without_projector(weights), config.init)
    elif config.model.pretrained or config.model.pretrained_file:
        load_imagenet(network.encoder, config.model)


def read_model(model: SavedModel | Path) -> tuple[Config, Weights]:
    if isinstance(model, SavedModel):
        return model.config(Config), model.weights("model")
    require(model.is_file(), f"{model} is not a run, a checkpoint or an exported model")
    weights = original_weights(model)
    require(weights, f"{model} is not a SiamABC checkpoint")
    has_filtration = any("_dw.att." in key for key in weights)
    if not has_filtration:
        logger.info(f"{model} has no filtration in its heads, so model.head_filtration is false")
    towers = [key for key in weights if "cls_tower" in key and key.endswith("running_mean")]
    shape = {"head_filtration": has_filtration, "score_layers": max(len(towers), 1)}
    preset = "s_tiny" if any(".xif" in key for key in weights) else "s_small"
    return load_config(Config, preset, model=shape), weights


def original_weights(path: Path) -> Weights:
    """From a bare state dict or a training checkpoint. Empty if they are another network's."""
    content = read_weights_file(path)
    state = content["state_dict"] if isinstance(content.get("state_dict"), dict) else content
    weights = {
        str(key).removeprefix("module."): one
        for key, one in state.items()
        if isinstance(one, Tensor)
    }
    return weights if any(key.startswith("connect_model.") for key in weights) else {}


def _is_projector(key: str) -> bool:
    return key.startswith(PROJECTOR_KEYS)


def _without_projector(weights: Weights) -> Weights:
    return {key: tensor for key, tensor in weights.items() if not _is_projector(key)}

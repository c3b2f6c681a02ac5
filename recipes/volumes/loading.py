"""Networks with weights: from our own models, or from the original's checkpoints."""

import dataclasses
from pathlib import Path

from recipes.volumes import original_weights
from recipes.volumes.config import Config
from recipes.volumes.networks.network import Network
from recipes.volumes.targets import Targets
from toolkit import logger, require
from toolkit.checkpoint import (
    SavedModel,
    Weights,
    find_model,
    load_weights,
    tested_init,
    with_prefix,
)

# What decides a model's predictions, beside its weights.
_MODEL_KEYS = ("channels", "labels", "regions", "model", "preprocessing")


def build_network(config: Config) -> Network:
    return Network(config.model, config.channels, Targets(config).outputs)


def load_network(model: SavedModel | Path, config: Config | None = None) -> tuple[Network, Config]:
    """`config` is for the original's checkpoints. Our own models bring theirs."""
    if isinstance(model, SavedModel):
        config = model.config(Config)
        weights, source = model.weights("model"), model.folder
    else:
        weights, source = original_weights.read_original(model), model
        require(original_weights.is_segmenter(weights), f"{model} is not a segmentation model")
        config = config or original_weights.published_config(weights, model)
        config = original_weights.as_trained(config)
        weights = original_weights.without_unused(weights, config.model)
    network = build_network(config)
    load_weights(network, weights, source)
    return network, config


def with_tested_model(config: Config) -> Config:
    """A test of `init`'s weights takes that model's settings, as a test of a run does."""
    if not (model := tested_init(config)):
        return config
    if not isinstance(model, SavedModel):
        return original_weights.as_trained(config)
    saved = model.config(Config)
    return dataclasses.replace(config, **{key: getattr(saved, key) for key in _MODEL_KEYS})


def initialise(network: Network, config: Config) -> None:
    """Apply `init_encoder` and `init`. Only layers whose size the data decides may differ."""
    own = network.state_dict()
    if config.init_encoder:
        weights = _read(config.init_encoder, config)
        # A plain vision transformer has no prefix, no pruning parts, and a head of its own.
        weights = with_prefix(weights, "encoder.") or weights
        encoder = with_prefix(own, "encoder.")
        pruning = {key: one for key, one in encoder.items() if key.startswith(("scorers", "exit"))}
        weights = pruning | {key: one for key, one in weights.items() if key in encoder}
        weights = _keep_resized(weights, encoder, ("patch_embed.", "pos_embed"))
        load_weights(network.encoder, weights, config.init_encoder)
    if config.init:
        weights = _read(config.init, config)
        if config.mode == "train":
            weights = _keep_resized(weights, own, ("decoder.out.",))
        load_weights(network, weights, config.init)


def _read(name: str, config: Config) -> Weights:
    model = find_model(name)
    if isinstance(model, SavedModel):
        model.config(Config)  # Refuses another recipe's.
        return model.weights("model")
    return original_weights.without_unused(original_weights.read_original(model), config.model)


def _keep_resized(weights: Weights, own: Weights, prefixes: tuple[str, ...]) -> Weights:
    resized = [
        key
        for key, tensor in own.items()
        if key.startswith(prefixes) and weights.get(key, tensor).shape != tensor.shape
    ]
    if resized:
        logger.info(f"starting afresh, because the sizes differ: {', '.join(resized)}")
    return weights | {key: own[key] for key in resized}

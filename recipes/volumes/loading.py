"""Building the network, and loading this recipe's models or the original's checkpoints."""

import dataclasses
from pathlib import Path

import torch

from recipes.volumes.compat import checkpoints
from recipes.volumes.config import Config
from recipes.volumes.data.targets import Targets
from recipes.volumes.networks.network import Network
from toolkit import UserError, find_start, load_config, logger, require
from toolkit.checkpoint import SavedModel, Weights, find_model, load_weights, with_prefix

# Beside its weights, these settings decide a model's predictions.
_MODEL_KEYS = ("channels", "labels", "regions", "model", "preprocessing")


def build_network(config: Config) -> Network:
    return Network(config.model, config.channels, Targets(config).outputs)


def is_original_checkpoint(path: Path) -> bool:
    return path.is_file() and checkpoints.is_segmenter(checkpoints.read_original(path))


def load_network(
    model: SavedModel | Path, preset: str | Path | None = None
) -> tuple[Network, Config]:
    """Load a trained network and its settings.

    Args:
        model: A model of this recipe, or a checkpoint file of the original project.
        preset: The preset or YAML file that the original's checkpoint was trained with.
    """
    if isinstance(model, SavedModel):
        config, weights, source = model.config(Config), model.weights("model"), model.folder
        advice = "a config is only for the original's checkpoints"
        require(not preset, f"{source} has its own settings; {advice}")
    else:
        weights, source = checkpoints.read_original(model), model
        require(checkpoints.is_segmenter(weights), f"{model} is not a segmentation model")
        config = load_config(Config, preset) if preset else matching_preset(weights, model)
        config = checkpoints.with_original_regions(config)
        weights = checkpoints.without_unused(weights, config.model.share_scorer)
    network = build_network(config)
    load_weights(network, weights, source)
    return network, config


def matching_preset(weights: Weights, path: Path) -> Config:
    """Find the paper's preset whose network has exactly the shapes of the checkpoint `path`."""
    used = checkpoints.without_unused(weights, share_scorer=False)
    shapes = {key: tensor.shape for key, tensor in used.items()}
    for name in ("btcv", "btcv_dense", "brats", "brats_dense"):
        config = load_config(Config, name)
        with torch.device("meta"):
            expected = build_network(config).state_dict()
        if shapes == {key: tensor.shape for key, tensor in expected.items()}:
            logger.warning(f"{path} holds no settings, so the paper's {name} preset is assumed")
            return config
    raise UserError(
        f"{path} holds no settings and is none of the paper's models; "
        "give the YAML file that it was trained with to `segment -c` or to Segmenter.load"
    )


def with_tested_model(config: Config) -> Config:
    """When `--init` names the model to test, replace the model's settings with its saved ones."""
    if isinstance(model := find_start(config).tested_model, SavedModel):
        saved = model.config(Config)
        return dataclasses.replace(config, **{key: getattr(saved, key) for key in _MODEL_KEYS})
    return checkpoints.with_original_regions(config) if model else config


def load_pretrained(network: Network, config: Config) -> None:
    """Apply `init_encoder` and `init`. Only layers whose size the data decides may differ."""
    if config.init_encoder:
        weights, initial = _read(config.init_encoder, config), network.encoder.state_dict()
        # A plain vision transformer has no `encoder.` prefix, no pruning layers, and an extra head.
        weights = with_prefix(weights, "encoder.") or weights
        pruning = {key: initial[key] for key in initial if key.startswith(("scorers", "exit"))}
        weights = pruning | {key: weights[key] for key in weights if key in initial}
        weights = _reset_resized(weights, initial, ("patch_embed.", "pos_embed"))
        load_weights(network.encoder, weights, config.init_encoder)
    if config.init:
        weights = _read(config.init, config)
        if config.mode == "train":
            weights = _reset_resized(weights, network.state_dict(), ("decoder.out.",))
        load_weights(network, weights, config.init)


def _read(name: str, config: Config) -> Weights:
    model = find_model(name)
    if isinstance(model, SavedModel):
        model.config(Config)  # This refuses a model of another recipe.
        return model.weights("model")
    return checkpoints.without_unused(checkpoints.read_original(model), config.model.share_scorer)


def _reset_resized(weights: Weights, initial: Weights, prefixes: tuple[str, ...]) -> Weights:
    """Replace each tensor under `prefixes` whose shape does not fit with its `initial` value."""
    allowed = [key for key in initial if key.startswith(prefixes) and key in weights]
    if resized := [key for key in allowed if weights[key].shape != initial[key].shape]:
        logger.info(f"starting afresh, because the sizes differ: {', '.join(resized)}")
    return weights | {key: initial[key] for key in resized}

"""Loading weights: from a run, an export, a published file, or ImageNet."""

from dataclasses import replace
from pathlib import Path

from recipes.tracking import fear
from recipes.tracking.compat import checkpoints, coreml
from recipes.tracking.config import Config, TrackerConfig
from recipes.tracking.networks.backbones import load_imagenet
from recipes.tracking.networks.siamabc import PROJECTOR_KEYS, SiamABC
from toolkit import find_start, logger
from toolkit.checkpoint import SavedModel, Weights, find_model, load_weights


def load_network(model: SavedModel | Path) -> tuple[SiamABC, Config]:
    """Load a trained network in eval mode, without the projector that only training needs."""
    config, weights = read_model(model)
    config.model = replace(config.model, projector_width=0)
    network = SiamABC(config.model)
    load_weights(network, _without_projector(weights), getattr(model, "folder", model))
    return network.eval(), config


def with_tested_model(config: Config) -> Config:
    """Return `config` with the `model` settings of the weights that `-m test --init` tests."""
    if not (model := find_start(config).tested_model):
        return config
    return replace(config, model=replace(Config.for_model(model).model, projector_width=0))


def as_calibrated(config: TrackerConfig, model: Path) -> TrackerConfig:
    """Return `config` with the `score_offset` that is stored with a checkpoint."""
    return replace(config, score_offset=Config.for_model(model).tracker.score_offset)


def initialise(network: SiamABC, config: Config) -> None:
    """Load a new run's pretrained weights: `init`, or else ImageNet's for the backbone."""
    if not config.init:
        if config.model.pretrained or config.model.pretrained_file:
            load_imagenet(network.encoder, config.model)
        return
    source, weights = read_model(find_model(config.init))
    state = network.state_dict()
    if (source.model.architecture, config.model.architecture) == ("fear", "siamabc"):
        shared = {key: weights[key] for key in weights if key.startswith(("encoder.", "neck."))}
        load_weights(network, state | shared, config.init)
        fear.unfold_norms(network)
        logger.info(f"the backbone and the neck start from {config.init}, and the heads are new")
    else:
        # Published files and exports have no projector, which then keeps its random weights.
        projector = {key: state[key] for key in state if key.startswith(PROJECTOR_KEYS)}
        weights = projector | weights if projector else _without_projector(weights)
        load_weights(network, weights, config.init)


def read_model(model: SavedModel | Path) -> tuple[Config, Weights]:
    if isinstance(model, SavedModel):
        return model.config(Config), model.weights("model")
    config = Config.for_model(model)
    if coreml.is_model(model):
        return config, fear.read_weights(model, SiamABC(config.model))
    if not config.model.head_filtration:
        logger.info(f"{model} has no filtration in its heads, so model.head_filtration is false")
    return config, checkpoints.read_weights(model)


def is_original_checkpoint(path: Path) -> bool:
    return path.is_file() and (coreml.is_model(path) or bool(checkpoints.read_weights(path)))


def _without_projector(weights: Weights) -> Weights:
    return {key: tensor for key, tensor in weights.items() if not key.startswith(PROJECTOR_KEYS)}

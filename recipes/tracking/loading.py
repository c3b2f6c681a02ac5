"""Loading weights: from a run, an export, the original program's checkpoints, or ImageNet."""

from dataclasses import replace
from pathlib import Path

from recipes.tracking.compat import checkpoints
from recipes.tracking.config import Config
from recipes.tracking.networks.backbones import load_imagenet
from recipes.tracking.networks.siamabc import PROJECTOR_KEYS, SiamABC
from toolkit import find_start, load_config, require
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
    tested, _ = read_model(model)
    return replace(config, model=replace(tested.model, projector_width=0))


def initialise(network: SiamABC, config: Config) -> None:
    """Load a new run's pretrained weights: `init`, or else ImageNet's for the backbone."""
    if config.init:
        _, weights = read_model(find_model(config.init))
        # Published files and exports have no projector, which then keeps its random weights.
        state = network.state_dict()
        projector = {key: state[key] for key in state if key.startswith(PROJECTOR_KEYS)}
        weights = projector | weights if projector else _without_projector(weights)
        load_weights(network, weights, config.init)
    elif config.model.pretrained or config.model.pretrained_file:
        load_imagenet(network.encoder, config.model)


def read_model(model: SavedModel | Path) -> tuple[Config, Weights]:
    if isinstance(model, SavedModel):
        return model.config(Config), model.weights("model")
    require(model.is_file(), f"{model} is not a run, a checkpoint or an exported model")
    weights = checkpoints.read_weights(model)
    require(weights, f"{model} is not a SiamABC checkpoint")
    preset, settings = checkpoints.infer_architecture(weights, model)
    return load_config(Config, preset, model=settings), weights


def is_original_checkpoint(path: Path) -> bool:
    return path.is_file() and bool(checkpoints.read_weights(path))


def _without_projector(weights: Weights) -> Weights:
    return {key: tensor for key, tensor in weights.items() if not key.startswith(PROJECTOR_KEYS)}

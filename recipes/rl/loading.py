"""Finding a trained policy, and loading its network and config."""

from pathlib import Path
from typing import Any

from torch import nn

from recipes.rl.config import Config
from recipes.rl.envs.probing import with_spaces
from recipes.rl.networks.actor_critic import ActorCritic
from recipes.rl.spaces import Spaces
from toolkit import UserError, find_start, require, unwrapped
from toolkit.checkpoint import SavedModel, Weights, find_model, load_weights
from toolkit.config import check_settings, override

_AUXILIARY = "auxiliary."


def find_policy(model: str | Path) -> SavedModel:
    found = find_model(model)
    if not isinstance(found, SavedModel):
        raise UserError(f"{model} is not a run, a checkpoint or an exported policy")
    require(
        found.recipe == Config.recipe,
        f"{model} is a model of the {found.recipe} recipe, not a policy",
    )
    return found


def saved_spaces(config: Config) -> Spaces | None:
    """Return the spaces of the run that this launch resumes, or of the model it starts from."""
    if saved := find_start(config).saved:
        return saved.config.spaces
    return find_policy(config.init).config(Config).spaces if config.init else None


def _policy_weights(weights: Weights) -> Weights:
    """Leave out the weights of an auxiliary loss, which acting does not need."""
    return {key: tensor for key, tensor in weights.items() if not key.startswith(_AUXILIARY)}


def load_initial_weights(network: nn.Module, model: str | Path) -> None:
    """Load the weights of `model`. Either side may have an auxiliary loss that the other lacks."""
    saved, initial = find_policy(model).weights("model"), unwrapped(network).state_dict()
    auxiliary = {key: saved.get(key, initial[key]) for key in initial if key.startswith(_AUXILIARY)}
    load_weights(network, _policy_weights(saved) | auxiliary, model)


def load_network(saved: SavedModel, encoder: str | None = None) -> tuple[ActorCritic, Config]:
    """Load the network in eval mode. This opens no environment, and imports only `encoder`."""
    config = saved.config(Config)
    require(
        encoder or not config.network.encoder,
        f"{saved.folder} names the Python code {config.network.encoder!r} as its encoder. If you "
        "trust that code, repeat its name as --network.encoder (to Policy.load, encoder=)",
    )
    config = override(config, {"network.encoder": encoder, "network.auxiliary_loss": None})
    network = ActorCritic(config.spaces, config.network)
    load_weights(network, _policy_weights(saved.weights("model")), saved.folder)
    return network.eval().requires_grad_(False), config


def load_with_env(model: str, values: dict[str, Any]) -> tuple[ActorCritic, Config]:
    """Load a network, and its config overridden by `values`. The environment must fit it."""
    network, saved = load_network(find_policy(model), values.get("network.encoder"))
    require(
        "env" in values or ":" not in saved.env,
        f"{model} names the Python code {saved.env!r} as its environment. If you trust that code, "
        "repeat its name as --env",
    )
    config = override(saved, {**values, "workers": 0})
    check_settings(config)
    config = with_spaces(override(config, {"expert": None}))
    require(
        config.spaces == saved.spaces,
        f"{config.env} has other observations or actions than {model} was trained on",
    )
    return network, config

"""Finding a trained policy, and loading its network and config."""

from pathlib import Path
from typing import Any

from recipes.rl.config import Config
from recipes.rl.envs.probing import with_spaces
from recipes.rl.networks.actor_critic import ActorCritic
from toolkit import UserError, require
from toolkit.checkpoint import SavedModel, find_model, load_weights
from toolkit.config import check_settings, override


def find_policy(model: str | Path) -> SavedModel:
    found = find_model(model)
    if not isinstance(found, SavedModel):
        raise UserError(f"{model} is not a run, a checkpoint or an exported policy")
    require(
        found.recipe == Config.recipe,
        f"{model} is a model of the {found.recipe} recipe, not a policy",
    )
    return found


def load_network(saved: SavedModel) -> tuple[ActorCritic, Config]:
    """The network in eval mode. Opens no environment, and imports no code named in the config."""
    config = saved.config(Config)
    network = ActorCritic(config.spaces, config.network)
    load_weights(network, saved.weights("model"), saved.folder)
    return network.eval().requires_grad_(False), config


def load_with_env(model: str, values: dict[str, Any]) -> tuple[ActorCritic, Config]:
    """A trained network and its config, overridden by `values`. The environment must fit it."""
    network, saved = load_network(find_policy(model))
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

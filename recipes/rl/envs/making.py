"""Building a Gymnasium environment from `--env`: an id, `module:id` or `module:factory`."""

import importlib
import inspect
import os
import sys
import warnings
from types import ModuleType
from typing import Any

from recipes.rl.config import Config
from recipes.rl.spaces import row_of
from toolkit import UserError, require
from toolkit.config import import_user_module

# Each prefix of an id maps to the module that registers it, and to what pip should install.
_FAMILIES = {
    "minigrid-": ("minigrid", "'.[policy]'"),
    "babyai-": ("minigrid", "'.[policy]'"),
    "vizdoom": ("vizdoom.gymnasium_wrapper", "'.[vizdoom]'"),
    "ale/": ("ale_py", "ale-py"),
}


def _import_extra(module: str, package: str, env: str) -> ModuleType:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"the environment {env} needs {error.name}: pip install {package}"
        ) from None


def make_env(config: Config, *, rendered: bool = False) -> Any:
    """Make a single environment, even if the config names a natively batched one."""
    env = make_raw(config, 1 if config.native else None, rendered)
    return _BatchOfOne(env) if config.native else env


def make_raw(config: Config, count: int | None, rendered: bool = False) -> Any:
    """Make a `VectorEnv` of `count` environments, or an `Env` if `count` is None."""
    gym = _import_extra("gymnasium", "'.[policy]'", config.env)
    module, _, name = config.env.rpartition(":")
    factory = None
    if module:
        factory = getattr(import_user_module(module, f"the environment {config.env}"), name, None)
    for prefix, family in _FAMILIES.items():
        if name.lower().startswith(prefix) and not module:
            _import_extra(*family, config.env)

    if rendered and sys.platform == "linux" and not os.environ.get("DISPLAY"):
        # Otherwise pygame looks for a screen that it does not need, and prints an error.
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    options: dict[str, Any] = {"render_mode": "rgb_array"} if rendered else {}
    options |= {"num_envs": count} if count else {}
    try:
        if callable(factory) and name not in gym.registry:
            env = _call_factory(gym, factory, config, options)
        else:
            env = _make_registered(gym, name, config, options)
    except TypeError as error:
        for key in config.env_kwargs:
            is_unknown = f"unexpected keyword argument '{key}'" in str(error)
            require(not is_unknown, f"the environment {config.env} takes no env_kwargs.{key}")
        raise
    wanted = gym.vector.VectorEnv if count else gym.Env
    require(
        isinstance(env, wanted),
        f"the environment {config.env} is a {type(env).__name__}, not a Gymnasium "
        f"{wanted.__name__}; a VectorEnv goes with --native, and an Env without",
    )
    return env


def _call_factory(gym: Any, factory: Any, config: Config, options: dict[str, Any]) -> Any:
    is_env_class = inspect.isclass(factory) and issubclass(factory, gym.Env | gym.vector.VectorEnv)
    # Otherwise a config file could call any installed function, with arguments of its own choice.
    require(
        is_env_class or not config.env_kwargs,
        f"{config.env} is not an environment class, so it is given no env_kwargs; "
        "set them inside the factory",
    )
    if "render_mode" not in inspect.signature(factory).parameters:
        options.pop("render_mode", None)
    return factory(**config.env_kwargs | options)


def _make_registered(gym: Any, name: str, config: Config, options: dict[str, Any]) -> Any:
    arguments = config.env_kwargs | options
    try:
        with warnings.catch_warnings(action="ignore"):
            if config.native:
                return gym.make_vec(name, vectorization_mode="vector_entry_point", **arguments)
            return gym.make(name, disable_env_checker=True, **arguments)
    except (gym.error.Error, ImportError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"the environment {config.env} cannot be made: {cause}") from None


class _BatchOfOne:
    """A vector environment of size 1 that acts as an `Env`. Reset it before every episode."""

    def __init__(self, batch: Any) -> None:
        self._batch = self.unwrapped = batch
        self.spec, self.metadata, self.close = batch.spec, batch.metadata, batch.close
        self.observation_space = batch.single_observation_space
        self.action_space = batch.single_action_space

    def reset(self, seed: int) -> tuple[Any, dict[str, Any]]:
        observation, info = self._batch.reset(seed=seed)
        return self._first(observation), row_of(info, 0)

    def step(self, action: Any) -> tuple[Any, ...]:
        from gymnasium.vector.utils import concatenate, create_empty_array

        empty: Any = create_empty_array(self.action_space)
        actions = concatenate(self.action_space, [action], empty)
        observation, *signals, info = self._batch.step(actions)
        observation, info = self._first(observation), row_of(info, 0)
        final = info.get("final_obs", observation), info.get("final_info", info)
        return final[0], *(signal[0] for signal in signals), final[1]

    def render(self) -> Any:
        return self._batch.render()[0]

    def _first(self, observation: Any) -> Any:
        from gymnasium.vector.utils import iterate

        return next(iterate(self._batch.observation_space, observation))

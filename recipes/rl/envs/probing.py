"""Opening an environment once, to check it and to describe its observations and actions."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from recipes.rl.config import Config
from recipes.rl.envs.experts import is_minigrid
from recipes.rl.envs.guard import guarded
from recipes.rl.envs.making import make_env
from recipes.rl.envs.sampler import Sampler
from recipes.rl.spaces import MASK, TEXT_BUCKETS, EnvError, Input, Spaces, find_mask
from toolkit import require

MAX_FEATURES = 100_000
# MiniGrid's objects, colours and states. A fourth state is the agent's heading in a full view.
_GRID_CODES = [11, 6, 4]
_SMALLEST_IMAGE = 16


def with_spaces(config: Config) -> Config:
    """The config with `spaces` filled in, once the environment and any expert have answered."""
    with guarded(config.env, config.timeout), closing(make_env(config)) as env:
        observation, info = env.reset(seed=0)
        spaces = _actions(env.action_space, config)
        spaces.inputs = _inputs(env, observation, config)
        spaces.masked = not spaces.is_continuous and find_mask(observation, info) is not None
        config = dataclasses.replace(config, spaces=spaces)
        sampler = Sampler(config, env)
        sampler.begin(0)
        if config.expert:
            sampler.ask_expert()
    return config


def _actions(space: Any, config: Config) -> Spaces:
    from gymnasium.spaces import Box, Discrete

    if isinstance(space, Discrete):
        count = config.actions or int(space.n)
        require(count <= space.n, f"actions is {count}, but {config.env} has only {space.n}")
        return Spaces(actions=count, first_action=int(space.start))
    if not (isinstance(space, Box) and np.issubdtype(space.dtype, np.floating)):
        raise EnvError(
            f"has the unsupported action space {space}; wrap it as Discrete, or as a Box of floats"
        )
    require(not config.actions, f"actions counts discrete ones, and {config.env} has none")
    low, high = (
        np.nan_to_num(bound.astype(np.float32)).ravel() for bound in (space.low, space.high)
    )
    return Spaces(
        actions=len(low), action_shape=list(space.shape), low=low.tolist(), high=high.tolist()
    )


def _inputs(env: Any, observation: Any, config: Config) -> dict[str, Input]:
    parts = [(path, space) for path, space in _parts(env.observation_space) if path != [MASK]]
    keys = list(dict.fromkeys(path[0] for path, _ in parts if path))
    for key in config.observe:
        require(key in keys, f"observe names {key}, but the keys of {config.env} are {keys}")
    inputs = {}
    for path, space in parts:
        if not config.observe or path[0] in config.observe:
            name, example = "/".join(path) or "observation", Input(path=path).find(observation)
            source = _input(name, space, example, is_minigrid(env), config.image_size)
            inputs[name] = dataclasses.replace(source, path=path)
    if not inputs:
        raise EnvError("has no observations")
    return inputs


def _parts(space: Any, *path: str) -> Iterator[tuple[list[str], Any]]:
    from gymnasium.spaces import Dict, Tuple

    if isinstance(space, Dict | Tuple):
        for key, part in space.items() if isinstance(space, Dict) else enumerate(space):
            yield from _parts(part, *path, str(key))
    else:
        yield list(path), space


def _input(name: str, space: Any, example: Any, may_be_grid: bool, image_size: int) -> Input:
    from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

    if isinstance(example, str):
        return Input("text", shape=[TEXT_BUCKETS])
    if not isinstance(space, Box | Discrete | MultiBinary | MultiDiscrete):
        raise EnvError(
            f"has the unsupported space {space} for `{name}`; wrap it, or leave it out with "
            "--observe"
        )
    shape = [int(side) for side in space.shape or ()]
    if np.size(example) != math.prod(shape):
        raise EnvError(f"returned `{name}` in the shape {np.shape(example)}, not {tuple(shape)}")
    if isinstance(space, Box) and space.dtype == np.uint8 and len(shape) in (2, 3):
        if may_be_grid and shape[2:] == [3] and (example < _GRID_CODES).all():
            return Input("codes", shape=shape, sizes=_GRID_CODES, starts=[0, 0, 0])
        if pixels := _image_input(shape, image_size):
            return pixels
    source = Input("vector", shape=[math.prod(shape)])
    if isinstance(space, Discrete | MultiDiscrete):
        source.kind, source.starts = "codes", np.ravel(space.start).tolist()
        source.sizes = np.ravel(space.n if isinstance(space, Discrete) else space.nvec).tolist()
    if (features := sum(source.sizes or source.shape)) > MAX_FEATURES:
        raise EnvError(
            f"has {features:,} features in `{name}`, over the limit of {MAX_FEATURES:,}; "
            "an image must be uint8"
        )
    return source


def _image_input(shape: list[int], image_size: int) -> Input | None:
    channels_first = len(shape) == 3 and shape[0] < shape[2] and shape[0] < _SMALLEST_IMAGE
    height, width, channels, *_ = (*shape[1:], shape[0]) if channels_first else (*shape, 1)
    if min(height, width) < _SMALLEST_IMAGE:
        return None
    scale = min(image_size / max(height, width), 1)
    sides = [max(round(side * scale), _SMALLEST_IMAGE) for side in (height, width)]
    return Input("pixels", shape=[*sides, channels], channels_first=channels_first)

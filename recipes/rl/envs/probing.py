"""Opening an environment once, to check it and to describe its observations and actions."""

import math
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from recipes.rl.config import Config
from recipes.rl.envs.experts import is_minigrid
from recipes.rl.envs.guard import guarded
from recipes.rl.envs.making import make_env
from recipes.rl.envs.sampler import Sampler
from recipes.rl.spaces import (
    MASK,
    MISFITS,
    TEXT_BUCKETS,
    ActionPart,
    EnvError,
    Input,
    Spaces,
    find,
    find_mask,
    misfit,
)
from toolkit import require

MAX_FEATURES = 100_000
# These count MiniGrid's objects, colours and states. In a full view a state may be a heading.
_GRID_CODES = [11, 6, 4]
_SMALLEST_IMAGE = 16


def with_spaces(config: Config, saved: Spaces | None = None) -> Config:
    """Return the config with `spaces` filled in, once the environment and any expert have answered.

    Args:
        config: The settings, which name the environment.
        saved: The spaces of the run or model to carry on; by default the config's. They are kept
            if the environment fits them, since the weights depend on them.
    """
    saved = saved or config.spaces
    with guarded(config.env, config.timeout), closing(make_env(config)) as env:
        first = env.reset(seed=0)
        if not (isinstance(first, tuple | list) and len(first) == 2):
            raise EnvError("must return (observation, info) from `reset`")
        found = _describe(env, config, *first)
        config = replace(config, spaces=saved if _fits(saved, found, first) else found)
        sampler = Sampler(config, env)
        sampler.begin(0)
        if config.expert:
            sampler.ask_expert()
    return config


def _describe(env: Any, config: Config, observation: Any, info: Any) -> Spaces:
    spaces = _actions(env.action_space, config)
    spaces.inputs = _inputs(env, observation, config)
    spaces.masked = bool(spaces.options) and find_mask(observation, info) is not None
    for kind, size in (("last_action", spaces.actions), ("last_reward", 1)):
        if getattr(config.network, kind):
            require(kind not in spaces.inputs, f"{config.env} already observes its `{kind}`")
            spaces.inputs[kind] = Input(kind, shape=[size])  # type: ignore[arg-type]
    return spaces


def _fits(saved: Spaces, found: Spaces, first: Any) -> bool:
    """Tell whether `saved` has the actions of `found`, and can read the `first` observation."""
    rest = {key: getattr(found, key) for key in ("inputs", "low", "high", "action_dtype")}
    has_same_actions = (
        replace(saved, **rest) == found
        and saved.options == found.options
        and saved.action_dtype in (None, found.action_dtype)
        and np.allclose(saved.low + saved.high, found.low + found.high, rtol=1e-6, atol=0)
    )
    if not has_same_actions or list(saved.inputs) != list(found.inputs):
        return False
    for old, new in zip(saved.inputs.values(), found.inputs.values(), strict=True):
        # Any numbers can be read as a vector, and any image in another layout at the same size.
        is_other_layout = old.kind == new.kind and old.channels_first != new.channels_first
        is_same_image = is_other_layout and max(old.shape[-3:-1]) == max(new.shape[-3:-1])
        if not (old == new or old.kind == "vector" or is_same_image):
            return False
    with suppress(EnvError):
        return bool(saved.read(*first))
    return False


def _actions(space: Any, config: Config) -> Spaces:
    from gymnasium.spaces import Box, Discrete

    if isinstance(space, Discrete):
        count = config.actions or int(space.n)
        require(count <= space.n, f"actions is {count}, but {config.env} has only {space.n}")
        spaces, usual = Spaces(actions=count, first_action=int(space.start)), "int64"
    else:
        require(not config.actions, f"actions needs one Discrete action, unlike {config.env}'s")
        if not isinstance(space, Box):
            return _composite_actions(space)
        low, high = _bounds(space)
        spaces = Spaces(actions=len(low), action_shape=list(space.shape), low=low, high=high)
        usual = "float32"
    dtype: Any = np.dtype(space.dtype).name
    spaces.action_dtype = None if dtype == usual else dtype
    return spaces


def _bounds(space: Any) -> list[list[float]]:
    """Return a `Box`'s lows and highs, narrowed to what floats hold, so that clipping is exact."""
    largest = float(np.finfo(np.float32).max) if space.dtype.kind == "f" else 2.0**53
    return np.array([space.low, space.high], float).clip(-largest, largest).reshape(2, -1).tolist()


def _composite_actions(whole: Any) -> Spaces:
    from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

    spaces = Spaces()
    for path, containers, space in _parts(whole):
        if not isinstance(space, Box | Discrete | MultiBinary | MultiDiscrete):
            raise EnvError(
                f"has the unsupported action space {space}; wrap it as Discrete, MultiDiscrete, "
                "MultiBinary or Box"
            )
        dtype: Any = np.dtype(space.dtype).name
        part = ActionPart(path, containers, [int(side) for side in space.shape or ()], dtype)
        if isinstance(space, Box):
            low, high = _bounds(space)
            spaces.low, spaces.high = spaces.low + low, spaces.high + high
        elif isinstance(space, MultiBinary):
            part.sizes, part.starts = [2] * part.size, [0] * part.size
        else:
            part.sizes, part.starts = _codes(space)
        spaces.action_parts.append(part)
        spaces.actions += sum(part.sizes) or part.size
    if not 0 < spaces.actions <= MAX_FEATURES:
        raise EnvError(f"has {spaces.actions:,} actions; the limit is 1 to {MAX_FEATURES:,}")
    if not whole.contains(spaces.for_env(spaces.uniform_label())):
        raise EnvError(f"has the action space {whole}, with an empty part or a key that is no text")
    return spaces


def _codes(space: Any) -> tuple[list[int], list[int]]:
    """Return the sizes and starts of a `Discrete` or `MultiDiscrete` space."""
    sizes = space.nvec if hasattr(space, "nvec") else space.n
    return np.ravel(sizes).tolist(), np.ravel(space.start).tolist()


def _parts(space: Any) -> Iterator[tuple[list[str], list[Any], Any]]:
    """Yield each leaf of a nested space, as its keys, their containers' kinds, and the leaf."""
    from gymnasium.spaces import Dict, Tuple

    if not isinstance(space, Dict | Tuple):
        yield [], [], space
        return
    container = "dict" if isinstance(space, Dict) else "tuple"
    for key, child in space.items() if isinstance(space, Dict) else enumerate(space):
        for path, containers, leaf in _parts(child):
            yield [str(key), *path], [container, *containers], leaf


def _inputs(env: Any, observation: Any, config: Config) -> dict[str, Input]:
    parts = [(path, leaf) for path, _, leaf in _parts(env.observation_space) if path[:1] != [MASK]]
    keys = list(dict.fromkeys(path[0] for path, _ in parts if path))
    for key in config.observe:
        require(key in keys, f"observe names {key}, but the keys of {config.env} are {keys}")
    inputs = {}
    for path, space in parts:
        if not config.observe or path[0] in config.observe:
            name = "/".join(path) or "observation"
            example = _example(name, space, observation, path)
            source = _input(name, space, example, is_minigrid(env), config)
            inputs[name] = replace(source, path=path)
    if not inputs:
        raise EnvError("has no observations")
    return inputs


def _example(name: str, space: Any, observation: Any, path: list[str]) -> str | np.ndarray:
    """Return the part of an observation at `path`, checked against its space."""
    from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

    shape = tuple(int(side) for side in space.shape or ())
    try:
        value = find(observation, path)
        if isinstance(value, str):
            return value
        if not isinstance(space, Box | Discrete | MultiBinary | MultiDiscrete):
            raise EnvError(
                f"has the unsupported space {space} for `{name}`; wrap it, or leave it out with "
                "--observe"
            )
        example = np.asarray(value).astype(float)
    except MISFITS as error:
        raise misfit(name, shape, error) from None
    if example.size != math.prod(shape):
        raise EnvError(f"returned `{name}` in the shape {example.shape}, not {shape}")
    return example


def _input(name: str, space: Any, example: Any, may_be_grid: bool, config: Config) -> Input:
    from gymnasium.spaces import Box, Discrete, MultiDiscrete

    if isinstance(example, str):
        return Input("text", shape=[TEXT_BUCKETS])
    shape = [int(side) for side in space.shape or ()]
    is_bytes = isinstance(space, Box) and space.dtype == np.uint8
    if is_bytes and 2 <= len(shape) <= 4:
        if may_be_grid and shape[2:][-1:] == [3] and (example < _GRID_CODES).all():
            return Input("codes", shape=shape, sizes=_GRID_CODES, starts=[0, 0, 0])
        if pixels := _image_input(shape, config.image_size):
            _check_pixels(name, example, shape)
            return pixels
    source = Input("vector", shape=[math.prod(shape)])
    if isinstance(space, Discrete | MultiDiscrete):
        source.kind, (source.sizes, source.starts) = "codes", _codes(space)
    if (features := sum(source.sizes or source.shape)) > MAX_FEATURES:
        raise EnvError(
            f"has {features:,} features in `{name}`, over the limit of {MAX_FEATURES:,}. It is "
            f"{space.dtype} {tuple(shape)}; an image is uint8 with two sides of {_SMALLEST_IMAGE} "
            "or more, and at most an axis of channels and one of frames"
        )
    return source


def _image_input(shape: list[int], image_size: int) -> Input | None:
    """Describe an array of this shape as pixels, or return None if it is too small."""
    frames, shape = shape[:-3], shape[-3:]
    # A long stack of grey frames is told from a low, wide image by its frames being square.
    may_be_channels = shape[0] < _SMALLEST_IMAGE or shape[-2] == shape[-1]
    channels_first = len(shape) == 3 and shape[0] < shape[2] and may_be_channels
    height, width, channels, *_ = (*shape[1:], shape[0]) if channels_first else (*shape, 1)
    if min(height, width) < _SMALLEST_IMAGE:
        return None
    scale = min(image_size / max(height, width), 1)
    sides = [max(round(side * scale), _SMALLEST_IMAGE) for side in (height, width)]
    return Input("pixels", shape=[*frames, *sides, channels], channels_first=channels_first)


def _check_pixels(name: str, example: np.ndarray, shape: list[int]) -> None:
    """Refuse what would be read as another picture: swapped axes, or fractions cut down to 0."""
    if list(example.squeeze().shape) != [side for side in shape if side != 1]:
        raise EnvError(f"returned `{name}` in the shape {example.shape}, not {tuple(shape)}")
    if example.max() <= 1 and (example % 1).any():
        raise EnvError(f"returned fractions in `{name}`, whose space is uint8; scale them by 255")

"""Playing whole episodes, each decided by its seed alone."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from recipes.rl.config import Config
from recipes.rl.envs.guard import require_valid
from recipes.rl.envs.pools import Pool, expert_labels, make_pool
from recipes.rl.envs.sampler import Record, Sampler
from recipes.rl.envs.views import Snapshot
from recipes.rl.networks.actor_critic import ActorCritic
from recipes.rl.networks.distributions import distribution_for
from recipes.rl.spaces import Observation, stack
from toolkit.data import preserved_globals, rng_for, seed_globals

# The network always sees this many rows, because its rounding depends on the batch's shape.
GROUP = 8


@dataclass
class Episode:
    """A played episode's metrics, and what it takes to record or draw it."""

    record: Record
    observations: list[Observation] = field(default_factory=list)
    actions: list[Any] = field(default_factory=list)
    action_scores: list[np.ndarray] = field(default_factory=list)
    """Each step's probabilities of the discrete options, and then its continuous means."""
    snapshots: dict[int, Snapshot] = field(default_factory=dict)
    """The snapshots by step. A long episode keeps an evenly spaced subset."""


def episode_pool(config: Config, *, rendered: bool = False) -> Pool:
    return make_pool(functools.partial(Sampler, config, rendered=rendered), config)


def play(
    model: ActorCritic | None,
    seeds: Sequence[int],
    pool: Pool,
    config: Config,
    *,
    snapshots: int = 0,
    keep_observations: bool = False,
) -> Iterator[Episode]:
    """Play each seed's episode with the model, or else the expert, keeping up to `snapshots`."""
    for start in range(0, len(seeds), GROUP):
        group = seeds[start : start + GROUP]
        with preserved_globals():
            # Some environments draw from the global generators.
            seed_globals(group[0], "episodes")
            episodes = _play_group(model, group, pool, config, snapshots, keep_observations)
        yield from episodes


def _play_group(
    model: ActorCritic | None,
    seeds: Sequence[int],
    pool: Pool,
    config: Config,
    snapshots: int,
    keep_observations: bool,
) -> list[Episode]:
    spaces, distribution = config.spaces, distribution_for(config.spaces)
    episodes = [Episode({"seed": seed}) for seed in seeds]
    rngs = [rng_for(seed, "actions") for seed in seeds]
    seen = pool.call("begin", dict(enumerate(seeds)))
    state = model.blank_state(GROUP) if model else None
    sample = distribution.sample if model else distribution.sample_label
    is_sampled = not (model and config.greedy)
    running, step, stride = dict.fromkeys(seen), 0, 1
    while running:
        if snapshots and step // stride >= snapshots - 1:
            stride *= 2
            for row in running:
                episodes[row].snapshots = dict([*episodes[row].snapshots.items()][::2])
        if snapshots and step % stride == 0:
            for row, snapshot in pool.call("snapshot", running).items():
                episodes[row].snapshots[step] = snapshot

        if model and state is not None:
            observations = stack([seen.get(row, seen[0]) for row in range(GROUP)])
            require_valid(observations, config)
            params, _, state = model.step(observations, state, np.zeros(GROUP, bool))
            logits, means = np.split(params[:, : spaces.actions], [spaces.options], -1)
            scores = np.concatenate([np.exp(logits), means], -1)
        else:
            params = scores = np.zeros((GROUP, spaces.actions))
            params[[*running]], _ = expert_labels(pool, running, config)
        noises = {row: distribution.noise(rngs[row], spaces.actions) for row in running}
        actions = {row: sample(params[row], noises[row] * is_sampled).tolist() for row in running}

        step += 1
        for row, outcome in pool.call("step", actions).items():
            episode = episodes[row]
            episode.observations += [seen[row]] * keep_observations
            episode.actions.append(actions[row])
            episode.action_scores.append(scores[row])
            seen[row] = outcome.observation
            if outcome.record:
                episode.record = outcome.record | {"task_info": episode.record}
                del running[row]
                if snapshots and not (last := pool.call("snapshot", {row: None})[row]).is_blank:
                    episode.snapshots[step] = last
    return episodes

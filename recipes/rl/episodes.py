"""Playing whole episodes, each decided by its seed alone."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from recipes.rl.config import Config
from recipes.rl.envs.guard import require_finite
from recipes.rl.envs.pools import Pool, make_pool
from recipes.rl.envs.sampler import Record, Sampler
from recipes.rl.envs.views import Look
from recipes.rl.networks.actor_critic import ActorCritic
from recipes.rl.networks.distributions import distribution_for
from recipes.rl.spaces import Observation, stack
from toolkit import Evaluation, distributed
from toolkit.data import preserved_globals, rng_for, seed_globals

# The network always sees this many rows, because its rounding depends on the batch's shape.
GROUP = 8


@dataclass
class Episode:
    record: Record
    observations: list[Observation] = field(default_factory=list)
    actions: list[Any] = field(default_factory=list)
    leanings: list[np.ndarray] = field(default_factory=list)
    """At each step, the discrete actions' probabilities or the mean continuous action."""
    looks: dict[int, Look] = field(default_factory=dict)
    """By step, evenly thinned in a long episode."""


def episode_pool(config: Config, *, rendered: bool = False) -> Pool:
    return make_pool(functools.partial(Sampler, config, rendered=rendered), config)


def play(
    model: ActorCritic | None,
    seeds: Sequence[int],
    pool: Pool,
    config: Config,
    *,
    looks: int = 0,
    keep_observations: bool = False,
) -> Iterator[Episode]:
    """One episode for each seed, by the model or else the expert, with up to `looks` pictures."""
    for start in range(0, len(seeds), GROUP):
        group = seeds[start : start + GROUP]
        with preserved_globals():
            # For environments that draw from the global generators.
            seed_globals(group[0], "episodes")
            episodes = _play_group(model, group, pool, config, looks, keep_observations)
        yield from episodes


def _play_group(
    model: ActorCritic | None,
    seeds: Sequence[int],
    pool: Pool,
    config: Config,
    looks: int,
    keep_observations: bool,
) -> list[Episode]:
    spaces, distribution = config.spaces, distribution_for(config.spaces)
    episodes = [Episode({"seed": seed}) for seed in seeds]
    rngs = [rng_for(seed, "actions") for seed in seeds]
    seen = pool.call("begin", dict(enumerate(seeds)))
    state = model.blank_state(GROUP) if model else None
    running, step, stride = dict.fromkeys(seen), 0, 1
    while running:
        if looks and step // stride >= looks - 1:
            stride *= 2
            for episode in (episodes[row] for row in running):
                episode.looks = {at: one for at, one in episode.looks.items() if at % stride == 0}
        if looks and step % stride == 0:
            for row, look in pool.call("look", running).items():
                episodes[row].looks[step] = look

        noises = {row: distribution.noise(rngs[row], spaces.actions) for row in running}
        if model and state is not None:
            observations = stack([seen.get(row, seen[0]) for row in range(GROUP)])
            require_finite(observations, config.env)
            choices, _, state = model.step(observations, state, np.zeros(GROUP, bool))
            leanings = choices[:, : spaces.actions] if spaces.is_continuous else np.exp(choices)
            actions = {
                row: distribution.sample(choices[row], noise * (not config.greedy)).tolist()
                for row, noise in noises.items()
            }
        else:
            leanings = _advice(pool, running, config)
            actions = {
                row: distribution.follow(leanings[row], noise).tolist()
                for row, noise in noises.items()
            }

        step += 1
        for row, outcome in pool.call("step", actions).items():
            episode = episodes[row]
            episode.observations += [seen[row]] * keep_observations
            episode.actions.append(actions[row])
            episode.leanings.append(leanings[row])
            seen[row] = outcome.observation
            if outcome.record:
                episode.record = outcome.record | {"task_info": episode.record}
                del running[row]
                if looks and not (last := pool.call("look", {row: None})[row]).is_blank:
                    episode.looks[step] = last
    return episodes


def _advice(pool: Pool, rows: Mapping[int, None], config: Config) -> np.ndarray:
    """Where the expert has no label, any discrete action will do, or the continuous zero."""
    spaces = config.spaces
    labels = np.full((GROUP, spaces.actions), 0 if spaces.is_continuous else 1 / spaces.actions)
    for row, label in pool.call("advise", rows).items():
        if label is not None:
            labels[row] = label
    return labels


def own_tasks(count: int) -> list[int]:
    """This process's tasks. Whole groups are dealt out, so they are the same for any number."""
    return [
        task
        for task in range(count)
        if task // GROUP % distributed.world_size() == distributed.rank()
    ]


def score(records: Mapping[int, Record]) -> Evaluation:
    """Merge every process's records. An environment voids an episode with `success: None`."""
    return Evaluation.gather(
        {
            task: record
            for task, record in records.items()
            if record.keys() - {"task_info"} and record.get("success", 0) is not None
        }
    )

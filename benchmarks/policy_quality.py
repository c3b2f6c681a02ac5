"""Train and test the policies whose scores benchmarks/README.md reports.

    python -m benchmarks.policy_quality [NAME ...] [--out runs/policy-quality]

Times are CPU seconds on one thread, with validation and the test, without imports.
"""

import argparse
import contextlib
import io
import os
from pathlib import Path
from typing import Any

import gymnasium as gym

from recipes.policy import Config, train
from toolkit import files, load_config

_BLIND = {"env": "benchmarks.policy_quality:cartpole_without_speeds", "steps": 100_000, "epochs": 4}
_DOOM_AT_RANDOM = {"mode": "test", "expert": "uniform", "test_expert": True}
# Each has a preset, further settings, and a number of seeds.
EXPERIMENTS: dict[str, tuple[str | None, dict[str, Any], int]] = {
    "default": (None, {}, 3),
    "cartpole": ("cartpole", {}, 3),
    "empty": ("minigrid_empty", {}, 3),
    "doorkey": ("minigrid", {}, 3),
    "doorkey_untuned": (None, {"env": "MiniGrid-DoorKey-5x5-v0"}, 3),
    "acrobot_untuned": (None, {"env": "Acrobot-v1"}, 3),
    "pendulum_untuned": (None, {"env": "Pendulum-v1"}, 3),
    "dagger": ("minigrid_dagger", {}, 3),
    "lunar_lander": ("lunar_lander", {}, 3),
    "mujoco": ("mujoco", {}, 1),
    "vizdoom": ("vizdoom", {}, 3),
    "vizdoom_random": ("vizdoom", _DOOM_AT_RANDOM, 1),
    "memory": (None, {**_BLIND, "network.memory": "gru"}, 3),
    "no_memory": (None, _BLIND, 3),
}


def cartpole_without_speeds(render_mode: str | None = None) -> gym.Env:
    """Only the cart's place and the pole's angle show, so their speeds must be remembered."""
    env = gym.make("CartPole-v1", render_mode=render_mode)
    full: Any = env.observation_space
    space = gym.spaces.Box(full.low[::2], full.high[::2])
    return gym.wrappers.TransformObservation(env, lambda observation: observation[::2], space)


def measure(name: str, out: Path) -> None:
    preset, values, seeds = EXPERIMENTS[name]
    runs = {f"seed {seed}": {"seed": seed} for seed in range(seeds)}
    if values.get("mode") != "test":
        stages = load_config(Config, preset).stages
        runs["untrained"] = {"steps": 0, **{f"stages.{stage}.steps": 0 for stage in stages}}
    for run, changes in runs.items():
        path = out / f"{name}-{run.removeprefix('seed ')}"
        config = load_config(Config, preset, path=str(path), threads=1, **values | changes)
        start, quiet = sum(os.times()[:4]), io.StringIO()
        with contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
            train(config)
        result = files.read_json(path / "results.json")[-1]
        print(
            f"{name}, {run}: reward {result['reward']:.4g}, success {result.get('success')}, "
            f"length {result['ep_length']:.4g}, from step {result['training_steps']}, "
            f"{sum(os.times()[:4]) - start:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(EXPERIMENTS))
    parser.add_argument("--out", type=Path, default=Path("runs/policy-quality"))
    arguments = parser.parse_args()
    for name in arguments.names or EXPERIMENTS:
        measure(name, arguments.out)

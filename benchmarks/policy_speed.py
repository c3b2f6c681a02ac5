"""Measure PPO's steps per CPU-second on CartPole, beside Stable-Baselines3 and SBX.

    python benchmarks/policy_speed.py [--repeats 5]

It needs the `benchmark` extra. SBX is measured too if `sbx-rl` is installed. All take the
`cartpole` preset's settings, the same eight in-process environments and one core, and they take
turns. Steadyloop's time is that of all of `train`, with its set-up, logs, checkpoint and one test
episode. A peer's is that of `learn` alone, with no logs, after a rollout in which SBX compiles.
"""

import argparse
import contextlib
import dataclasses
import gc
import importlib.util
import io
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from recipes.policy import Config, train
from toolkit import load_config

SAME_LSTM = {"lstm_hidden_size": 64, "shared_lstm": True, "enable_critic_lstm": False}
NO_SBX = "SBX is skipped, because sbx-rl is not installed"


def steadyloop(config: Config) -> float:
    quiet = io.StringIO()
    with (
        contextlib.redirect_stdout(quiet),
        contextlib.redirect_stderr(quiet),
        tempfile.TemporaryDirectory() as folder,
    ):
        start = time.process_time()
        train(dataclasses.replace(config, path=folder))
        return config.steps / (time.process_time() - start)


def stable_baselines(config: Config) -> float:
    if config.network.memory == "none":
        return _peer(PPO, "MlpPolicy", {}, config)
    return _peer(RecurrentPPO, "MlpLstmPolicy", SAME_LSTM, config)


def sbx(config: Config) -> float:
    import sbx

    return _peer(sbx.PPO, "MlpPolicy", {"net_arch": config.network.hidden}, config)


def _peer(algorithm: Any, policy: str, policy_kwargs: dict[str, Any], config: Config) -> float:
    model = algorithm(
        policy,
        make_vec_env(config.env, config.envs),
        n_steps=config.rollout_steps,
        batch_size=config.batch_size,
        n_epochs=config.epochs,
        gamma=config.gamma,
        gae_lambda=config.gae_lambda,
        ent_coef=config.entropy_weight,
        vf_coef=config.value_weight / 2,
        learning_rate=lambda left: left * config.schedule.lr,
        clip_range=lambda left: left * config.clip,
        policy_kwargs=dict(policy_kwargs),
        seed=config.seed,
        device="cpu",
    )
    model.learn(2 * config.envs * config.rollout_steps)
    start = time.process_time()
    model.learn(config.steps)
    return config.steps / (time.process_time() - start)


def peers(memory: str = "none") -> dict[str, Callable[[Config], float]]:
    """Return the installed peers by name. SBX has no recurrent PPO."""
    has_sbx = memory == "none" and importlib.util.find_spec("sbx")
    return {"Stable-Baselines3": stable_baselines} | ({"SBX": sbx} if has_sbx else {})


@contextlib.contextmanager
def one_core() -> Iterator[None]:
    """Keep torch to one thread and, on Linux, JAX too, which starts one for each usable core."""
    with contextlib.ExitStack() as restore:
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        if sys.platform == "linux":
            cores = os.sched_getaffinity(0)
            restore.callback(os.sched_setaffinity, 0, cores)
            os.sched_setaffinity(0, {max(cores)})
        yield


@one_core()
def rates(memory: str, steps: int, repeats: int) -> dict[str, list[float]]:
    """Return each contender's steps per CPU-second in each turn."""
    lean = {"threads": 1, "validate_every": 0, "tasks": 1, "pictures": 0, "network.memory": memory}
    contenders = {"Steadyloop": steadyloop} | peers(memory)
    for contender in contenders.values():  # The first call pays for lazy imports.
        contender(load_config(Config, "cartpole", steps=256, **lean))
    measured: dict[str, list[float]] = {name: [] for name in contenders}
    for seed in range(repeats):
        for name, contender in contenders.items():
            config = load_config(Config, "cartpole", seed=seed, steps=steps, **lean)
            gc.collect()  # No contender pays for collecting another's garbage.
            measured[name].append(contender(config))
    return measured


def compare(title: str, memory: str, steps: int, repeats: int) -> None:
    measured = rates(memory, steps, repeats)
    ours = measured.pop("Steadyloop")
    print(f"{title}: Steadyloop {statistics.median(ours):,.0f}")
    for name, theirs in measured.items():
        ratios = ", ".join(f"{one / other:.2f}" for one, other in zip(ours, theirs, strict=True))
        print(f"  {name} {statistics.median(theirs):,.0f}; ratios {ratios}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    if "SBX" not in peers():
        print(NO_SBX)
    compare("PPO", "none", 20_480, repeats)
    compare("PPO with an LSTM", "lstm", 3072, repeats)

"""Steps per CPU-second on CartPole beside Stable-Baselines3. Needs the `benchmark` extra.

    python benchmarks/policy_speed.py [--repeats 3]

Both take the `cartpole` preset's settings, the same eight in-process environments and one thread,
and they take turns. Steadyloop's time is that of all of `train`, with its set-up, logs, checkpoint
and one test episode. Stable-Baselines3's is that of `learn` alone, with no logs.
"""

import argparse
import contextlib
import dataclasses
import io
import statistics
import tempfile
import time

import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from recipes.policy import Config, train
from toolkit import load_config

SAME_LSTM = {"lstm_hidden_size": 64, "shared_lstm": True, "enable_critic_lstm": False}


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
    has_memory = config.network.memory != "none"
    model = (RecurrentPPO if has_memory else PPO)(
        "MlpLstmPolicy" if has_memory else "MlpPolicy",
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
        policy_kwargs=SAME_LSTM if has_memory else {},
        seed=config.seed,
        device="cpu",
    )
    start = time.process_time()
    model.learn(config.steps)
    return config.steps / (time.process_time() - start)


def compare(name: str, memory: str, steps: int, repeats: int) -> None:
    def config_for(seed: int, steps: int) -> Config:
        lean = {"threads": 1, "validate_every": 0, "tasks": 1, "pictures": 0}
        return load_config(
            Config, "cartpole", seed=seed, steps=steps, network={"memory": memory}, **lean
        )

    for contender in (steadyloop, stable_baselines):
        contender(config_for(0, 256))  # The first call pays for lazy imports.
    pairs = [
        (steadyloop(config_for(seed, steps)), stable_baselines(config_for(seed, steps)))
        for seed in range(repeats)
    ]
    ours, theirs = (statistics.median(rates) for rates in zip(*pairs, strict=True))
    ratios = ", ".join(f"{one / other:.2f}" for one, other in pairs)
    print(f"{name}: Steadyloop {ours:,.0f}, Stable-Baselines3 {theirs:,.0f}; ratios {ratios}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    torch.set_num_threads(1)
    compare("PPO", "none", 20_480, repeats)
    compare("PPO with an LSTM", "lstm", 3072, repeats)

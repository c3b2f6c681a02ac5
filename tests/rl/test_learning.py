"""Each loss, observation and action really learns, on tasks that take seconds."""

import re
from pathlib import Path

import gymnasium as gym
import pytest

from recipes.rl.config import Config, plan_stages
from recipes.rl.envs.experts import shortest_path
from tests.harness import metrics, results
from tests.rl.helpers import TOYS, configured, trained
from toolkit import load_config
from toolkit.config.loading import preset_names

SMALL = {"envs": 8, "rollout_steps": 16, "batch_size": 64, "epochs": 4, "lr": 3e-3}
CLONING = {"losses": {"imitation": 1}, "teacher_forcing": [1], "expert": TOYS + "answer"}


def test_the_defaults_learn_cartpole():
    assert trained(steps=10_000, tasks=8)["reward"] > 150


@pytest.mark.parametrize("kind", ["vector", "code", "text", "pixels"])
def test_each_kind_of_observation_is_learnt_under_an_action_mask(kind):
    settings = SMALL | {"env_kwargs": {"kind": kind}, "lr": 1e-3, "steps": 1024}
    assert trained(env=TOYS + "Sign", **settings)["success"] == 1


def test_a2c_learns():
    settings = SMALL | {"losses": {"a2c": 1}, "epochs": 1, "steps": 2048}
    assert trained(env=TOYS + "Sign", **settings)["success"] == 1


@pytest.mark.parametrize(("memory", "continuous"), [("gru", False), ("lstm", True)])
def test_memory_solves_what_cannot_be_solved_without(memory, continuous):
    task = SMALL | {"env": TOYS + "Recall-v0", "env_kwargs.continuous": continuous, "steps": 2560}
    assert trained("with", **task, network={"memory": memory})["success"] == 1
    assert trained("without", **task)["success"] < 0.8


@pytest.mark.parametrize("continuous", [False, True])
def test_a_users_expert_is_cloned(continuous):
    task = {"env": TOYS + "Recall", "env_kwargs.continuous": continuous, "network.memory": "gru"}
    assert trained(**task, **SMALL, **CLONING, steps=768)["success"] == 1


def test_an_expert_without_labels_teaches_and_logs_nothing():
    settings = CLONING | {"expert": TOYS + "silent", "steps": 256, "log_every": 1}
    trained(env=TOYS + "make_recall", **SMALL, **settings)
    for row in metrics("run"):
        assert row["train/loss"] == row["train/teacher_ratio"] == row["train/grad_norm"] == 0
        assert "train/imitation" not in row


def test_stages_hand_their_policy_on_and_stop_early(capsys):
    Path("plan.yml").write_text(
        """
        env: MiniGrid-Empty-Random-5x5-v0
        expert: shortest_path
        stages:
          dagger:
            steps: 4000
            losses: {imitation: 1}
            teacher_forcing: [1, 0, 0]
            validate_every: 512
            stop: {metric: ep_length, at_most: 4}
        losses: {ppo: 1, imitation: 1}
        steps: 128
        """
    )
    result = trained(preset="plan.yml", **SMALL, log_every=1)
    assert re.search("up to 4,000 steps of 1 imitation.*stages/dagger", capsys.readouterr().out)
    assert result["success"] == 1
    assert result["ep_length"] < 4.5
    assert result["training_steps"] == 128
    assert {"train/ppo", "train/imitation"} <= metrics("run")[0].keys()

    first = metrics("run/stages/dagger")
    assert first[-1]["step"] == results("run/stages/dagger")[0]["training_steps"] < 4000
    assert first[0]["train/teacher_ratio"] == 1 > first[-1]["train/teacher_ratio"]


def test_a_stage_that_stopped_early_stays_stopped():
    settings = SMALL | {"env": TOYS + "Sign", "stop": {"on": "train", "at_least": 0.9}}
    first = trained(**settings, steps=50_000)
    assert first["training_steps"] < 5000
    assert trained(**settings, steps=50_000) == first


def test_the_expert_takes_the_shortest_paths_in_the_empty_room():
    env = gym.make("minigrid:MiniGrid-Empty-5x5-v0")
    lengths = []
    for place in [(x, y) for x in (1, 2, 3) for y in (1, 2, 3) if (x, y) != (3, 3)]:
        for heading in range(4):
            env.reset(seed=0)
            env.unwrapped.agent_pos, env.unwrapped.agent_dir = place, heading
            while not any(env.step(shortest_path(env, None))[2:4]):
                pass
            lengths.append(env.unwrapped.step_count)
    assert sum(lengths) / 32 == 3.5


@pytest.mark.parametrize("name", ["DoorKey-6x6", "LavaCrossingS9N1", "MultiRoom-N2-S4"])
def test_the_expert_can_be_tested_and_passes_doors_and_lava(name):
    settings = {"mode": "test", "expert": "shortest_path", "test_expert": True, "tasks": 8}
    result = trained(env=f"MiniGrid-{name}-v0", **settings)
    assert result["success"] == 1
    assert result["checkpoint"] == "the expert shortest_path"


def test_the_expert_has_no_label_for_an_unreachable_goal():
    from minigrid.core.world_object import Wall

    env = gym.make("MiniGrid-Empty-5x5-v0")
    env.reset(seed=0)
    env.unwrapped.grid.vert_wall(2, 0, obj_type=Wall)
    assert shortest_path(env, None) is None


def test_minigrid_is_read_as_codes_and_text():
    inputs = configured(env="MiniGrid-DoorKey-5x5-v0").spaces.inputs
    kinds = {name: source.kind for name, source in inputs.items()}
    assert kinds == {"direction": "codes", "image": "codes", "mission": "text"}


@pytest.mark.parametrize("preset", preset_names(Config))
def test_presets_load_and_their_rollouts_divide_into_minibatches(preset):
    config = load_config(Config, preset)
    for stage in (*plan_stages(config), config):
        assert stage.envs * stage.rollout_steps % stage.batch_size == 0

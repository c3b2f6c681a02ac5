"""Exact resume, any number of processes, and repeatable tests, on real processes."""

import signal
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.harness import Fault, assert_same_weights, final_weights, metrics, results
from tests.rl.helpers import TOYS, policy, trained

SHORT = (
    *("--envs", 5, "--rollout_steps", 8, "--batch_size", 12, "--epochs", 2, "--steps", 240),
    *("--save_every", 40, "--log_every", 1, "--validate_every", 120, "--episode_limit", 30),
    *("--tasks", 3, "--val_tasks", 2, "--pictures", 0),
)
DAGGER = (
    *("--env", "MiniGrid-DoorKey-5x5-v0", "--expert", "shortest_path", "--network.memory", "gru"),
    *("--lr", 2e-3, "--stages.first.lr", 3e-3),
    *("--stages.first.steps", 200, "--stages.first.losses.imitation", 1),
    *("--stages.first.teacher_forcing", "[1, 0]"),
)


@pytest.mark.parametrize(
    ("flags", "processes"),
    [(("--env", "Pendulum-v1", "--network.memory", "lstm"), 3), (DAGGER, 1), (("--native",), 2)],
    ids=["memory", "stages", "native"],
)
def test_a_run_killed_in_mid_episode_resumes_to_the_same_bits(flags, processes):
    policy("calm", *SHORT, *flags, processes=processes).succeeded()
    killed = policy("stormy", *SHORT, *flags, processes=processes, fault=Fault(150))
    assert killed.codes[0] == -signal.SIGKILL
    elsewhere = ("--workers", 2) * (flags == DAGGER)
    resumed = policy("stormy", *SHORT, *flags, *elsewhere, processes=processes).succeeded()
    assert "resuming at step" in resumed.output
    assert "fresh episodes" not in resumed.output
    assert_same_weights("stormy", "calm")
    assert metrics("stormy") == metrics("calm")


@pytest.mark.parametrize(
    "source",
    [
        {"env": TOYS + "Counter", "env_kwargs": {"fault": "noise"}},
        {"env": TOYS + "Counters", "env_kwargs": {"mode": "SameStep"}, "native": True},
    ],
)
def test_an_environment_that_cannot_be_restored_goes_on_with_fresh_episodes(source, capsys):
    trained(**source, envs=2, rollout_steps=4, steps=8)
    assert trained(**source, envs=2, rollout_steps=4, steps=16)["training_steps"] == 16
    assert f"{source['env']} could not be brought back" in capsys.readouterr().err


@pytest.mark.parametrize("memory", ["none", "gru"])
def test_the_process_count_does_not_change_the_experiment(memory):
    flags = (*SHORT, "--network.memory", memory, "--steps", 160)
    policy("one", *flags).succeeded()
    stop = Fault(80, signal=signal.SIGTERM, rank=1)
    stopped = policy("mixed", *flags, "--accumulate", 2, processes=2, fault=stop).stopped()
    assert "SIGTERM: saved step 80" in stopped.output
    policy("mixed").succeeded()
    torch.testing.assert_close(final_weights("mixed"), final_weights("one"), atol=1e-4, rtol=1e-4)
    for actual, expected in zip(metrics("mixed"), metrics("one"), strict=True):
        assert actual == pytest.approx(expected, abs=1e-4)


def test_a_tasks_record_depends_on_neither_processes_nor_the_checkpoints_before_it():
    tiny = {"envs": 4, "rollout_steps": 10, "episode_limit": 20, "greedy": False, "tasks": 11}
    trained(env="Pendulum-v1", **tiny, steps=200, save_every=40, keep=0, network={"memory": "gru"})
    (alone,) = results("run")
    many = ("-m", "test", "-r", "run/checkpoints/step-*", "--test_every", 110)
    outcome = policy("run", *many, processes=3).succeeded()
    assert outcome.output.count("test of run/checkpoints/step-00000200: reward") == 1
    assert [result["training_steps"] for result in results("run")[1:]] == [40, 120, 200]
    assert results("run")[-1]["tasks"] == alone["tasks"]
    assert [task["task_info"]["seed"] for task in alone["tasks"]] == list(range(11))
    assert alone["reward"] == pytest.approx(sum(task["reward"] for task in alone["tasks"]) / 11)

    policy("run", "-m", "test", "--tasks", 2, "--workers", 2).succeeded()
    assert results("run")[-1]["tasks"] == alone["tasks"][:2]
    board = EventAccumulator("run/tensorboard").Reload()
    assert {"test/reward", "test/num_tasks_evaled"} <= set(board.Tags()["scalars"])


def test_validation_leaves_training_and_the_normalisers_alone():
    tiny = {"envs": 2, "rollout_steps": 8, "steps": 48, "tasks": 1, "val_tasks": 2}
    trained("watched", **tiny, validate_every=16)
    trained("unwatched", **tiny)
    assert_same_weights("watched", "unwatched")
    weights = final_weights("watched")
    assert weights["model.encoders.0.count"] == weights["model.returns.count"] == 48


def test_a_test_draws_the_view_the_path_and_the_actions():
    trained(env="MiniGrid-Empty-5x5-v0", steps=0, tasks=2, pictures=2, episode_limit=6)
    names = {"test/agent_view", "test/trajectory", "test/action_probs"}
    assert set(EventAccumulator("run/tensorboard").Reload().Tags()["images"]) == names
    assert len(list(Path("run/samples").glob("*.png"))) == 3

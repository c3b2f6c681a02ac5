"""Composite actions, the last action and reward as inputs, and users' encoders and losses."""

import re
from contextlib import closing
from pathlib import Path

import datasets
import numpy as np
import onnxruntime
import pytest
import torch

from recipes.cli import main
from recipes.rl import Policy
from recipes.rl.data.collector import Collector
from recipes.rl.loading import find_policy, load_network
from recipes.rl.networks.actor_critic import ActorCritic
from tests.harness import assert_same_weights, final_weights, metrics
from tests.rl.helpers import TOYS, configured, policy, trained
from tests.rl.toys import Bandit, Console
from toolkit import UserError

QUICK = {"envs": 8, "rollout_steps": 16, "lr": 0.01, "epochs": 4, "network.hidden": [16]}
CONSOLE = {"env": TOYS + "Console", **QUICK}
FEEDBACK = {"network.last_action": True, "network.last_reward": True}
PAGE = Path(__file__).parents[2] / "docs/policy.md"


@pytest.mark.parametrize("kind", ["multi_discrete", "multi_binary", "tuple", "dict"])
def test_ppo_learns_each_composite_action_under_its_mask(kind):
    result = trained(**CONSOLE, env_kwargs={"kind": kind}, steps=1280, pictures=1)
    assert result["success"] == 1
    env, acting = Console(kind), Policy("run")
    assert env.step(acting.act(*env.reset(seed=3)))[1] == 1


def test_native_environments_take_composite_actions():
    assert trained(**QUICK, env=TOYS + "Consoles", native=True, steps=1280)["success"] == 1


@pytest.mark.slow
def test_composite_actions_are_imitated_live_and_from_a_recording_and_exported():
    task = {**CONSOLE, "env_kwargs.kind": "tuple", "network.memory": "gru", "steps": 768}
    live = {"expert": TOYS + "answer", "losses": {"imitation": 1}, "teacher_forcing": [1, 0]}
    assert trained("live", **task, **live)["success"] == 1
    main(["record", "live", "--env", task["env"], "--episodes", "32", "-o", "shown"])
    assert {dial for dial, _ in datasets.load_from_disk("shown")["action"][:]} == {5, 6}
    offline = {"data": "shown", "losses": {"demonstrations": 1}, "demonstration_epochs": 4}
    assert trained("offline", **task, **offline)["success"] == 1

    main(["export", "live", "-o", "policy.onnx"])
    network, config = load_network(find_policy("live"))
    seen, memory = config.spaces.blank(3), torch.rand(3, 64)
    seen["action_mask"][:, 0] = False
    inputs = {**seen, "memory": memory.numpy()}
    (params,) = onnxruntime.InferenceSession("policy.onnx").run(["choices"], inputs)
    expected = network.step(seen, memory, np.zeros(3, bool))[0]
    np.testing.assert_allclose(params, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.slow
def test_the_last_action_and_reward_solve_a_task_that_shows_nothing():
    task = {**QUICK, "env": TOYS + "Bandit", "network.memory": "gru", "network.memory_size": 16}
    task |= {"batch_size": 32, "steps": 1536}
    assert trained("blind", **task)["success"] < 0.8
    assert trained("told", **task, **FEEDBACK)["success"] == 1
    env, acting = Bandit(), Policy("told")
    for seed in range(4):
        acting.reset()
        observation, reward, *_ = env.step(acting.act(*env.reset(seed=seed)))
        assert acting.act(observation, reward=reward) == env.answer
    with pytest.raises(UserError, match="sees its last reward"):
        acting.act(observation)


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep", "Disabled"])
def test_feedback_is_the_step_before_and_zero_at_an_episodes_start(mode):
    native = {"env": TOYS + "Counters", "native": True, "env_kwargs.mode": mode}
    config = configured(**native if mode else {"env": TOYS + "Counter"}, **FEEDBACK, envs=2)
    with closing(Collector(config)) as collector:
        rollout = collector.collect(ActorCritic(config.spaces, config.network), 0).rollout
    goes_on = ~rollout.starts[..., None]
    taken = torch.nn.functional.one_hot(rollout.actions.roll(1, 0), 2)
    assert torch.equal(rollout.observations["last_action"], (taken * goes_on).float())
    assert torch.equal(rollout.observations["last_reward"], goes_on.float())


def test_composite_actions_with_feedback_resume_exactly(monkeypatch):
    box = Console("tuple").action_space
    monkeypatch.setattr("tests.rl.toys.Shaped.action_space", box)
    task = {**QUICK, **FEEDBACK, "env": TOYS + "Shaped", "episode_limit": 5, "tasks": 1}
    trained("whole", **task, steps=256)
    trained("halves", **task, steps=128, schedule_steps=256)
    trained("halves", **task, steps=256)
    assert_same_weights("halves", "whole")


@pytest.fixture
def mine():
    """The code of docs/policy.md, as a module in the working folder."""
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    Path("mine.py").write_text(next(block for block in blocks if "def encoder" in block))
    return {"network.encoder": "mine:encoder", "network.auxiliary_loss": "mine:PredictAction"}


def test_the_documented_encoder_and_loss_train_and_run_only_when_named(mine, capsys):
    task = {**QUICK, "tasks": 1, "episode_limit": 9, "log_every": 1}
    trained("start", **task, **mine, steps=0)
    trained(**task, **mine, steps=256, auxiliary_weight=3)
    before, after = final_weights("start"), final_weights("run")
    for key in ("model.encoders.0.0.weight", "model.auxiliary.loss.head.weight"):
        assert not torch.equal(before[key], after[key])
    row = metrics("run")[0]
    ppo = row["train/ppo"] + 0.5 * row["train/value"] - 0.01 * row["train/entropy"]
    assert row["train/loss"] == pytest.approx(ppo + 3 * row["train/auxiliary"], abs=1e-4)

    with pytest.raises(UserError, match=r"repeat its name as --network\.encoder"):
        Policy("run")
    with pytest.raises(UserError, match=r"add --network\.encoder mine:encoder"):
        trained("copy", "run/config.yml")
    main(["export", "run", "-o", "model", "--network.encoder", "mine:encoder"])
    main(["play", "model", "-o", "a.gif", "--network.encoder", "mine:encoder"])
    assert "wrote a.gif: seed 0" in capsys.readouterr().out
    trained("tuned", **task, **mine, init="model", steps=0)
    key = "model.encoders.0.0.weight"
    assert torch.equal(final_weights("tuned")[key], after[key])


@pytest.mark.slow
def test_an_auxiliary_loss_trains_alike_on_two_processes(mine):
    flags = [f"--{key}={value}" for key, value in (QUICK | mine).items()]
    flags += ["--steps=256", "--tasks=1", "--pictures=0", "--validate_every=0"]
    policy("one", *flags).succeeded()
    policy("two", *flags, processes=2).succeeded()
    torch.testing.assert_close(final_weights("two"), final_weights("one"), atol=1e-4, rtol=0)


def mean_square(features, batch):
    return features.square().mean()


def unflattened(name, source):
    return torch.nn.Unflatten(1, (2, 2))


@pytest.mark.parametrize(
    ("key", "name", "message"),
    [
        ("auxiliary_loss", "mean_square", "a loss for each step"),
        ("encoder", "unflattened", r"into \[batch, features\]"),
    ],
)
def test_code_that_does_not_fit_is_named(key, name, message):
    with pytest.raises(UserError, match=message):
        trained(**QUICK, network={key: f"tests.rl.test_extensions:{name}"})

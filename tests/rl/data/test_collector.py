"""Rollouts: how episodes end, who acted, and how the steps are shared out."""

import dataclasses
from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recipes.rl.data.collector import Collector
from recipes.rl.data.rollouts import estimate_advantages, minibatches, standardise
from recipes.rl.envs.sampler import task_seeds, training_seed
from recipes.rl.losses import Prediction, policy_losses
from recipes.rl.networks.actor_critic import ActorCritic
from tests.rl.helpers import TOYS, configured


def collect(config):
    torch.manual_seed(0)
    model = ActorCritic(config.spaces, config.network)
    torch.nn.init.normal_(model.twins.weight3, std=0.1)  # Otherwise every value would be 0.
    with closing(Collector(config)) as collector:
        experience = collector.collect(model, 0)
    advantages = estimate_advantages(*experience.trace, config.gamma, config.gae_lambda)
    experience.rollout = experience.with_advantages(advantages, config)
    return model, experience


@pytest.mark.parametrize("ending", ["terminated", "truncated", "both"])
@pytest.mark.parametrize("mode", ["seeded", "NextStep", "SameStep", "Disabled"])
def test_only_truncation_bootstraps_and_with_its_own_episodes_memory(mode, ending):
    source = {"env": TOYS + "Counter", "env_kwargs": {"ending": ending}}
    if mode != "seeded":
        source = {"env": TOYS + "Counters", "env_kwargs": {"ending": ending, "mode": mode}}
    config = configured(
        **source,
        native=mode != "seeded",
        envs=2,
        rollout_steps=8 if mode == "NextStep" else 6,
        gamma=0.5,
        gae_lambda=1,
        network={"memory": "lstm", "normalise_rewards": False},
    )
    model, experience = collect(config)
    whole = {"observation": torch.arange(4.0).view(4, 1, 1)}
    values = model(whole, model.blank_state(1), torch.zeros(4, 1, dtype=bool))[1].detach().flatten()
    assert abs(values[3]) > 0.01
    future = values[3] * (ending == "truncated")
    returns = torch.stack([1.75 + future / 8, 1.5 + future / 4, 1 + future / 2])

    rollout = experience.rollout
    real = rollout.real[:, 0].bool()
    torch.testing.assert_close(rollout.returns[real, 0], returns.repeat(2))
    torch.testing.assert_close(rollout.values[real, 0], values[:3].repeat(2))
    assert rollout.standardised[real].mean() == pytest.approx(0, abs=1e-5)
    assert experience.steps == len(experience.seen["observation"]) == 12
    record = {"reward": 3, "success": 1, "ep_length": 3, "weather": "fine", "count": 3}
    assert experience.episodes == [record] * 4


def test_the_episode_limit_truncates_an_endless_environment():
    config = configured(env=TOYS + "Counter", env_kwargs={"ending": "never"}, episode_limit=5)
    assert {record["ep_length"] for record in collect(config)[1].episodes} == {5}


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("memory", ["none", "gru"])
def test_an_update_begins_with_the_probabilities_that_acted(env, memory):
    config = configured(env=env, envs=4, batch_size=64, network={"memory": memory})
    model, experience = collect(config)
    batch = next(minibatches(experience.rollout, config, 0))
    dist_params, values, _ = model(batch.observations, batch.state[0], batch.starts)
    torch.testing.assert_close(model.head.log_prob(dist_params, batch.actions), batch.log_probs)
    torch.testing.assert_close(values, batch.values)


def test_forced_actions_are_the_experts_and_give_no_policy_gradient():
    config = configured(env=TOYS + "Recall", expert=TOYS + "answer_last", teacher_forcing=[1])
    model, experience = collect(config)
    assert {record["reward"] for record in experience.episodes} == {1}
    assert experience.forced == experience.labelled == experience.steps // 4

    batch = next(minibatches(experience.rollout, config, 0))
    dist_params, values, _ = model(batch.observations, batch.state[0], batch.starts)
    ppo = policy_losses(Prediction(dist_params, values, 0.2), batch, config)["ppo"]
    (gradient,) = torch.autograd.grad(ppo, dist_params)
    assert torch.equal(gradient.any(-1), batch.labelled == 0)


BASE = configured()


@given(st.integers(1, 6), st.integers(1, 9), st.integers(1, 40), st.integers(1, 3), st.booleans())
def test_each_epoch_weighs_every_step_once(envs, steps, batch_size, accumulate, has_memory):
    network = dataclasses.replace(BASE.network, memory="gru" if has_memory else "none")
    sizes = {"envs": envs, "rollout_steps": steps, "batch_size": batch_size, "epochs": 2}
    config = dataclasses.replace(BASE, **sizes, accumulate=accumulate, network=network)
    rollout = collect(config)[1].rollout
    rollout.returns = torch.arange(steps * envs).view(steps, envs)
    drawn = []
    for batch in minibatches(rollout, config, 0):
        assert len(batch) % accumulate == 0
        assert len(batch.starts) == (steps if has_memory else 1)
        assert batch.real.sum() == pytest.approx(accumulate)
        drawn += batch.returns[batch.real > 0].tolist()
    for epoch in np.split(np.array(drawn), 2):
        assert sorted(epoch) == list(range(steps * envs))


def test_minibatches_are_drawn_anew_each_epoch():
    rollout = collect(BASE)[1].rollout
    members = [frozenset(part.returns.flatten().tolist()) for part in minibatches(rollout, BASE, 0)]
    assert len(set(members)) == len(members) == 2 * BASE.epochs


def test_a_single_advantage_is_left_as_it_is():
    assert standardise(np.array([[2.0]]), np.array([[True]])) == 2


@given(st.integers(0, 2**40), st.integers(0, 999), st.integers(0, 10**9))
def test_training_validation_and_test_seeds_never_meet(seed, slot, episode):
    test, validation = task_seeds("test", 10**6), task_seeds("val", 10**6)
    assert test[-1] < validation[0] < validation[-1] < training_seed(seed, slot, episode) < 2**31

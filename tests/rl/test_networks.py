"""Distributions, memory and normalisers, against PyTorch and NumPy."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recipes.rl.networks.actor_critic import Memory, TwinPerceptrons
from recipes.rl.networks.distributions import Categorical, Gaussian
from recipes.rl.networks.encoders import Normaliser
from recipes.rl.spaces import Spaces


def test_gaussian_probabilities_are_joint_and_in_the_environments_units():
    head = Gaussian(Spaces(actions=2, low=[0, -3e38], high=[10, 3e38]), log_std=-1)
    outputs, actions = torch.randn(4, 3, 2), torch.randn(4, 3, 2)
    dist_params = head(outputs, None).detach()
    radius = torch.tensor([5.0, 1.0])
    normal = torch.distributions.Normal(torch.tensor([5, 0]) + radius * outputs, radius / torch.e)
    joint = torch.distributions.Independent(normal, 1)
    torch.testing.assert_close(head.log_prob(dist_params, actions), joint.log_prob(actions))
    torch.testing.assert_close(head.entropy(dist_params), joint.entropy())

    drawn = head.sample(dist_params[0, 0].numpy(), head.noise(np.random.default_rng(0), 20_000, 2))
    assert drawn.mean(0) == pytest.approx(normal.mean[0, 0].numpy(), abs=0.05)
    assert drawn.std(0) == pytest.approx(normal.stddev[0, 0].numpy(), rel=0.03)


def test_categorical_draws_follow_the_probabilities_and_the_mask():
    logits = torch.tensor([1.0, 3.0, 9.0]).log()
    dist_params = Categorical()(logits, torch.tensor([True, True, False]))
    noise = Categorical.noise(np.random.default_rng(0), 20_000, 3)
    counts = np.bincount(Categorical.sample(dist_params.numpy(), noise))
    assert counts / 20_000 == pytest.approx([0.25, 0.75], abs=0.01)
    assert Categorical.entropy(dist_params) == pytest.approx(0.5623, abs=1e-4)


@pytest.mark.parametrize("kind", ["gru", "lstm"])
@given(st.lists(st.lists(st.booleans(), min_size=3, max_size=3), min_size=2, max_size=7))
def test_a_replay_remembers_and_forgets_as_acting_did(kind, starts):
    torch.manual_seed(0)
    memory, starts = Memory(kind, 5, 4), torch.tensor(starts)
    features, first = torch.randn(len(starts), 3, 5), torch.randn(3, memory.state_size)
    state, acted = first, []
    for step in range(len(starts)):
        output, state = memory(features[step, None], state, starts[step, None])
        acted.append(output)
    torch.testing.assert_close(memory(features, first, starts)[0], torch.cat(acted))

    otherwise, _ = memory(features, first + 1, starts)
    is_same = torch.isclose(otherwise, torch.cat(acted), atol=1e-6, rtol=0).all(-1)
    assert is_same[starts.cumsum(0) > 0].all()
    assert not is_same[0, ~starts[0]].any()


@given(st.lists(st.integers(0, 20), min_size=1, max_size=5))
def test_a_normaliser_holds_the_moments_of_all_that_it_observed(sizes):
    rng, normaliser = np.random.default_rng(0), Normaliser(2)
    batches = [rng.normal(size, 3, (size, 2)) for size in (2, *sizes)]
    for batch in batches:
        normaliser.observe(batch)
    seen = np.concatenate(batches)
    np.testing.assert_allclose(normaliser.mean, seen.mean(0), atol=1e-4)
    np.testing.assert_allclose(normaliser.std, seen.std(0), atol=1e-4)


def test_the_twins_share_no_weight():
    twins = TwinPerceptrons(3, 8, 2)
    torch.nn.init.normal_(twins.weight2)
    _, values = twins(torch.randn(5, 3))
    values.sum().backward()
    for parameter in twins.parameters():
        actor, critic = parameter.grad
        assert critic.any()
        assert not actor.any()


@pytest.mark.parametrize(("kind", "base"), [("gru", torch.nn.GRU), ("lstm", torch.nn.LSTM)])
def test_acting_runs_the_forward_of_an_edited_rnn(kind, base):
    class Doubled(base):
        def forward(self, *inputs):
            outputs, state = super().forward(*inputs)
            return 2 * outputs, state

    memory = Memory(kind, 5, 4)
    inputs = torch.randn(1, 3, 5), torch.randn(3, memory.state_size), torch.zeros(1, 3, dtype=bool)
    outputs, state = memory(*inputs)
    memory.rnn.__class__ = Doubled
    torch.testing.assert_close(memory(*inputs), (2 * outputs, state))

"""Any observation is read as what it is or refused, and any action lies in its space."""

import dataclasses
from contextlib import suppress

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from recipes.rl import Policy
from recipes.rl.envs.probing import with_spaces
from recipes.rl.networks.distributions import build_head, distribution_for
from recipes.rl.spaces import EnvError, Input, Spaces
from tests.harness import assert_same_weights, final_weights
from tests.rl.helpers import TOYS, configured, trained
from tests.rl.toys import Shaped
from toolkit import UserError

SHAPED = {"env": TOYS + "Shaped", "episode_limit": 3}
TINY = {**SHAPED, "envs": 2, "rollout_steps": 4, "epochs": 1, "tasks": 1, "network.hidden": [4]}
BASE = configured(**SHAPED)


def described(**attributes):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in attributes.items():
            patch.setattr(Shaped, name, value)
        return with_spaces(dataclasses.replace(BASE, spaces=Spaces())).spaces


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize(
    ("shape", "read"),
    [
        ((4, 64, 64, 3), (4, 64, 64, 3)),
        ((4, 96, 96, 3), (4, 84, 84, 3)),
        ((4, 3, 48, 96), (4, 42, 84, 3)),
        ((4, 96, 96, 1), (4, 84, 84, 1)),
        ((4, 96, 96), (84, 84, 4)),
        ((16, 96, 96), (84, 84, 16)),
    ],
)
def test_stacked_frames_are_pixels_and_stay_apart(shape, read):
    found = described(observation_space=pixels(*shape))
    frames = np.broadcast_to(np.arange(shape[0], dtype=np.uint8), shape[::-1]).T
    seen = found.read(frames, {})["observation"]
    assert (found.inputs["observation"].kind, seen.shape) == ("pixels", read)
    by_frame = seen if seen.ndim == 4 else np.moveaxis(seen, -1, 0)
    assert [np.unique(frame).item() for frame in by_frame] == list(range(shape[0]))


def test_stacked_frames_train_through_convolutions_and_are_drawn(monkeypatch):
    monkeypatch.setattr(Shaped, "observation_space", pixels(4, 16, 16, 3))
    trained(**TINY, steps=8, pictures=1)
    assert final_weights("run")["model.encoders.0.layers.0.weight"].shape == (32, 12, 8, 8)


def test_a_run_that_flattened_its_frames_and_rounded_its_actions_goes_on_so(monkeypatch):
    monkeypatch.setattr(Shaped, "observation_space", pixels(2, 16, 16, 3))
    monkeypatch.setattr(Shaped, "action_space", spaces.Box(-9.1, 9.1, (1,), np.float64))
    monkeypatch.setattr(Shaped, "step", lambda env, _: (env.reset(seed=0)[0], 1, False, False, {}))
    bounds = {"low": [float(np.float32(-9.1))], "high": [float(np.float32(9.1))]}
    inputs = {"observation": Input(shape=[1536])}
    saved = Spaces(inputs, actions=1, action_shape=[1], **bounds)
    trained("whole", **TINY, spaces=saved, steps=16)
    trained("halves", **TINY, spaces=saved, steps=8, schedule_steps=16)
    trained("halves", **TINY, steps=16)
    assert_same_weights("halves", "whole")
    trained("tuned", **TINY, init="whole", steps=0)
    assert Policy("tuned").act(np.zeros((2, 16, 16, 3))).dtype == np.float32


def test_saved_spaces_win_only_where_the_environment_fits_them(monkeypatch):
    def spaces_after(saved, **values):
        return with_spaces(dataclasses.replace(BASE, **values), saved).spaces

    monkeypatch.setattr(Shaped, "observation_space", pixels(16, 32, 32))
    monkeypatch.setattr(Shaped, "action_space", spaces.Box(-1, 1, (1,)))
    found = spaces_after(Spaces())

    def reading(source):
        return dataclasses.replace(found, inputs={"observation": source})

    for fitting in (Input(shape=[16 * 32 * 32]), Input("pixels", shape=[16, 32, 32])):
        assert spaces_after(reading(fitting)) == reading(fitting) != found
    for other in (reading(Input(shape=[5])), dataclasses.replace(found, high=[2.0])):
        assert spaces_after(other) == found
    assert spaces_after(found, image_size=16).inputs["observation"].shape == [16, 16, 16]


@pytest.mark.parametrize(
    ("space", "shown", "message"),
    [
        (spaces.Box(0, 1, (2,)), np.zeros(3), r"`observation` in the shape \(3,\), not \(2,\)"),
        (spaces.Box(0, 1, (2,)), (np.zeros(2), {}), r"cannot be read in the shape \(2,\)"),
        (spaces.Dict(a=spaces.Discrete(2)), {"b": 0}, "`a` that cannot be read.* no key 'a'"),
        (pixels(16, 20, 3), np.zeros((20, 16, 3)), r"shape \(20, 16, 3\), not \(16, 20, 3\)"),
        (pixels(16, 16), np.full((16, 16), 0.5), "fractions in `observation`"),
        (spaces.Box(0, 1, (200, 200, 3)), None, r"It is float32 \(200, 200, 3\); an image is"),
    ],
)
def test_a_wrong_observation_is_described(space, shown, message):
    with pytest.raises(UserError, match=message):
        described(observation_space=space, shown=shown)


def test_a_tensor_is_an_observation():
    found = described(shown=torch.ones(2))
    assert found.read(torch.tensor([0.5, 1]), {})["observation"].tolist() == [0.5, 1]


def test_a_code_outside_its_space_is_refused(monkeypatch):
    monkeypatch.setattr(Shaped, "observation_space", spaces.MultiDiscrete([2, 2]))
    monkeypatch.setattr(Shaped, "shown", np.array([2, 0]))
    with pytest.raises(UserError, match="a value of `observation` that is outside its space"):
        trained(**TINY, steps=8)


ANYTHING = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("a"), inner),
    max_leaves=6,
)


@pytest.mark.filterwarnings("ignore")
@given(ANYTHING, ANYTHING, st.sampled_from(["vector", "codes", "pixels"]))
def test_any_observation_and_mask_give_arrays_or_a_message(observation, mask, kind):
    source = Input(kind, ["a"], [16, 16, 1] if kind == "pixels" else [2], [2, 2], [0, 0])
    with suppress(EnvError):
        seen = Spaces({"a": source}, 2, masked=True).read({"a": observation}, {"action_mask": mask})
        assert (list(seen["a"].shape), seen["action_mask"].shape) == (source.shape, (2,))


LEAVES = st.sampled_from(
    [
        *(spaces.Box(-0.1, 0.1, (2,), dtype) for dtype in (np.float16, np.float32, np.float64)),
        spaces.Box(0, np.inf, (), np.float64),
        spaces.Box(-3, 4, (1, 2), np.int8),
        spaces.Box(0, np.iinfo(np.int64).max, (1,), np.int64),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3]], start=[[1, -4]], dtype=np.int16),
        spaces.MultiBinary([2, 1]),
    ]
)
ACTION_SPACES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("ab0"), inner, min_size=1).map(spaces.Dict)
    ),
    max_leaves=4,
)


@given(ACTION_SPACES, st.sampled_from([0, 1, 1e6]))
def test_every_action_lies_in_its_space_alone_and_in_a_batch(space, scale):
    found = described(action_space=space)
    distribution, rng = distribution_for(found), np.random.default_rng(0)
    outputs = torch.tensor(scale * rng.normal(size=(3, found.actions)), dtype=torch.float32)
    params = build_head(found, 0.0)(outputs, None).detach()
    drawn = distribution.sample(params.numpy(), distribution.noise(rng, 3, found.actions))
    assert gym.vector.utils.batch_space(space, 3).contains(found.for_env(drawn))
    action = found.for_env(drawn[0].tolist())
    assert space.contains(action)
    if found.action_parts:
        again = found.encode(found.flatten(action))
        assert np.array_equal(again[: found.options], drawn[0, : found.options])


def test_a_composites_probability_and_entropy_are_those_of_its_parts():
    box = spaces.Box(-1, 1, (1,))
    found = described(action_space=spaces.Tuple([spaces.Discrete(2), box, spaces.Discrete(3)]))
    outputs, distribution = torch.randn(6), distribution_for(found)
    params = build_head(found, -1.0)(outputs, None)
    parts = [torch.distributions.Categorical(logits=logits) for logits in outputs[:5].split([2, 3])]
    parts.append(torch.distributions.Normal(outputs[5], np.exp(-1)))
    taken = zip(parts, map(torch.tensor, (1, 2, 0.3)), strict=True)
    torch.testing.assert_close(
        distribution.log_prob(params, torch.tensor([0, 1, 0, 0, 1, 0.3])),
        sum(part.log_prob(value) for part, value in taken),
    )
    torch.testing.assert_close(distribution.entropy(params), sum(part.entropy() for part in parts))

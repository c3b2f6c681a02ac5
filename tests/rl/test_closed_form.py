"""PPO's closed-form gradient trains as autograd does, and steps aside for edited code."""

import pytest
import torch

from recipes.rl import closed_form, losses
from recipes.rl.networks.twins import TwinPerceptrons
from tests.harness import assert_same_weights, final_weights, metrics
from tests.rl.helpers import TOYS, trained

TINY = {"envs": 4, "rollout_steps": 16, "steps": 128, "tasks": 1, "log_every": 1, "lr": 0.01}
TINY |= {"batch_size": 32, "epochs": 3, "clip": 0.02, "episode_limit": 12}


@pytest.fixture
def calls(monkeypatch):
    made, function = [], closed_form.ClosedForm.backward
    monkeypatch.setattr(
        closed_form.ClosedForm, "backward", lambda *args: made.append(1) or function(*args)
    )
    return made


@pytest.mark.parametrize(
    "task",
    [
        {"entropy_weight": 0, "expert": "uniform", "teacher_forcing": [0.3]},
        {"env": TOYS + "Sign", "env_kwargs.kind": "code", "network.hidden": [8]},
    ],
)
def test_it_trains_as_autograd_does(task, calls):
    trained("plain", **TINY, **task, plain=True)
    assert not calls
    trained("fast", **TINY, **task)
    assert len(calls) == 1 + 2 * 3 * 2
    torch.testing.assert_close(final_weights("fast"), final_weights("plain"), atol=1e-4, rtol=0)
    for fast, plain in zip(metrics("fast"), metrics("plain"), strict=True):
        assert fast == pytest.approx(plain, abs=1e-4)


def wider_clip(prediction, batch, config):
    return losses.ppo_loss(prediction._replace(clip=1.1 * prediction.clip), batch, config)


@pytest.mark.parametrize("edit", ["loss", "network"])
def test_an_edit_turns_it_off(edit, calls, monkeypatch):
    forward = TwinPerceptrons.forward
    if edit == "loss":
        monkeypatch.setitem(losses.LOSSES, "ppo", wider_clip)
    else:
        monkeypatch.setattr(TwinPerceptrons, "forward", lambda net, x: forward(net, x.clamp(-5, 5)))
    trained("plain", **TINY, plain=True)
    trained("fast", **TINY)
    assert len(calls) == 1
    assert_same_weights("fast", "plain")

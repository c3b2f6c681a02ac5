"""Adding a loss term, as docs/policy.md shows it."""

import re
from pathlib import Path

import pytest
import torch

from recipes.rl import losses
from tests.harness import final_weights, metrics
from tests.rl.helpers import trained
from toolkit import UserError

TINY = {"envs": 2, "rollout_steps": 8, "steps": 32, "tasks": 1, "log_every": 1}
PAGE = Path(__file__).parents[2] / "docs/policy.md"


def test_the_documented_term_is_logged_and_trained_as_itself(monkeypatch):
    monkeypatch.setattr(losses, "LOSSES", dict(losses.LOSSES))
    section = PAGE.read_text().partition("## Changing the recipe")[2]
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], dict(vars(losses)))
    trained("plain", **TINY)
    trained("added", **TINY, losses={"ppo": 1, "kl": 50})

    for row in metrics("added"):
        assert row["train/kl"] > 0
        ppo = row["train/ppo"] + 0.5 * row["train/value"] - 0.01 * row["train/entropy"]
        assert row["train/loss"] == pytest.approx(ppo + 50 * row["train/kl"], rel=1e-4, abs=1e-4)
    added, plain = (final_weights(run)["model.twins.weight3"] for run in ("added", "plain"))
    assert not torch.allclose(added[0], plain[0], atol=1e-4)


def test_a_term_cannot_take_a_name_that_is_already_logged(monkeypatch):
    monkeypatch.setitem(losses.LOSSES, "entropy", losses.value_loss)
    with pytest.raises(UserError, match="already logs entropy"):
        trained(**TINY)

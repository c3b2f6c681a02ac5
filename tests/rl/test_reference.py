"""Returns, losses and test results against AllenAct's own outputs."""

import dataclasses
import json

import numpy as np
import pytest
import torch

from recipes.rl.config import Config
from recipes.rl.episodes import score
from recipes.rl.losses import policy_losses
from recipes.rl.networks.distributions import Categorical
from recipes.rl.returns import estimate_advantages, standardise
from recipes.rl.rollouts import Rollout
from recipes.rl.stages import teacher_forcing
from tests import references
from toolkit import Means
from toolkit.checkpoint.discovery import nearest_multiples

pytestmark = pytest.mark.reference
REFERENCE = json.loads((references.FOLDER / "policy/losses.json").read_text())
GIVEN = {key: torch.tensor(one) for key, one in REFERENCE["batch"].items() if key != "what"}


def close(actual, expected):
    np.testing.assert_allclose(torch.as_tensor(actual).detach(), expected, atol=1e-5)


def losses_and_gradients(config, **changes):
    logits, values = (GIVEN[key].clone().requires_grad_() for key in ("logits", "values"))
    even = torch.full_like(values, 1 / values.numel())
    recorded = ("actions", "old_log_probs", "old_values", "returns", "advantages")
    recorded += ("normalized_advantages",)
    batch = Rollout({}, None, None, *(GIVEN[key] for key in recorded), None, even, even, even)
    batch = dataclasses.replace(batch, **changes)
    losses = policy_losses(Categorical()(logits, None), values, batch, config, config.clip)
    losses["loss"].backward()
    return losses | {"grad_logits": logits.grad, "grad_values": values.grad}


@pytest.mark.parametrize("case", REFERENCE["returns"]["cases"])
def test_returns(case):
    given = {key: np.array(one) for key, one in REFERENCE["returns"]["inputs"].items()}
    values, ended = given["values"], given["done"].astype(bool)
    next_values = np.vstack([values[1:], given["next_value"]]) * ~ended
    trace = case["gae_lambda"] if case["use_gae"] else 1
    advantages = estimate_advantages(
        given["rewards"], values, next_values, ended, case["gamma"], trace
    )
    expected = case["expected"]
    close(advantages, expected["advantages"])
    close(advantages + values, expected["returns"])
    close(standardise(advantages, np.ones_like(ended)), expected["normalized_advantages"])


@pytest.mark.parametrize(
    ("name", "case"), [(name, case) for name in ("ppo", "a2c") for case in REFERENCE[name]["cases"]]
)
def test_policy_gradient_losses(name, case):
    given = case["params"]
    config = Config(
        losses={name: 1},
        clip=given.get("clip_param", 0.1),
        clip_values=given.get("use_clipped_value_loss", True),
        value_weight=given["value_loss_coef"],
        entropy_weight=given["entropy_coef"] or 1e-12,  # At 0 the entropy is not worked out.
    )
    raw = {} if given.get("normalize_advantage", True) else {"standardised": GIVEN["advantages"]}
    ours = losses_and_gradients(config, **raw)
    ours |= {f"{name}_total": ours["loss"], "action": ours[name], "entropy": -ours["entropy"]}
    for key, expected in case["expected"].items():
        close(ours[key], expected)


@pytest.mark.parametrize("case", REFERENCE["imitation"]["cases"])
def test_imitation(case):
    valid = torch.tensor(case["expert_valid"]).float()
    if "expert_policy" in case:
        labels = torch.tensor(case["expert_policy"])
    else:
        actions = torch.tensor(case["expert_actions"])[..., None]
        labels = (actions == torch.arange(GIVEN["logits"].shape[-1])).float()
    weights = valid / valid.sum().clamp(min=1)
    ours = losses_and_gradients(Config(losses={"imitation": 1}), labels=labels, labelled=weights)
    ours["expert_cross_entropy"] = ours["imitation"]
    for key in case["expected"].keys() - {"logged"}:
        close(ours[key], case["expected"][key])


def test_test_aggregation():
    given = REFERENCE["test_aggregation"]
    evaluation = score(dict(enumerate(record for part in given["workers"] for record in part)))
    result = given["expected"]["result"]
    means = {key.split("/")[1]: one for key, one in result.items() if "/" in key}
    assert evaluation.means == pytest.approx({**means, "num_tasks_evaled": len(result["tasks"])})
    assert evaluation.tasks == result["tasks"]


def test_weighted_means():
    given, means = REFERENCE["weighted_means"], Means()
    for part in given["parts"]:
        for key, mean in part["means"].items():
            means.add({key: mean}, part["counts"][key])
    assert means.merged() == pytest.approx(given["expected"]["means"])


def test_linear_decay():
    given = REFERENCE["linear_decay"]
    line = given["params"]
    config = Config(steps=line["steps"], teacher_forcing=[line["startp"], line["endp"]])
    close([teacher_forcing(config, step) for step in given["at"]], given["expected"])


def test_checkpoint_selection():
    given = REFERENCE["checkpoint_selection"]
    assert nearest_multiples(given["steps"], given["interval"]) == given["expected"]

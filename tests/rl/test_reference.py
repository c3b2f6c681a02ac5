"""Returns, losses and test results against AllenAct's own outputs."""

import dataclasses
import json

import numpy as np
import pytest
import torch

from recipes.rl.config import Config
from recipes.rl.data.rollouts import Rollout, estimate_advantages, standardise
from recipes.rl.evaluation import score
from recipes.rl.losses import Prediction, policy_losses
from recipes.rl.networks.distributions import Categorical
from tests import references
from toolkit import Means
from toolkit.checkpoint.discovery import nearest_multiples

pytestmark = pytest.mark.reference
REFERENCE = json.loads((references.FOLDER / "policy/losses.json").read_text())
BATCH = {key: torch.tensor(value) for key, value in REFERENCE["batch"].items() if key != "what"}


def close(actual, expected):
    np.testing.assert_allclose(torch.as_tensor(actual).detach(), expected, atol=1e-5)


def losses_and_gradients(config, **changes):
    logits, values = (BATCH[key].clone().requires_grad_() for key in ("logits", "values"))
    even = torch.full_like(values, 1 / values.numel())
    recorded = ("actions", "old_log_probs", "old_values", "returns", "advantages")
    recorded += ("normalized_advantages",)
    batch = Rollout({}, None, None, *(BATCH[key] for key in recorded), None, even, even, even)
    batch = dataclasses.replace(batch, **changes)
    losses = policy_losses(
        Prediction(Categorical()(logits, None), values, config.clip), batch, config
    )
    losses["loss"].backward()
    return losses | {"grad_logits": logits.grad, "grad_values": values.grad}


@pytest.mark.parametrize("case", REFERENCE["returns"]["cases"])
def test_returns(case):
    reference = {key: np.array(value) for key, value in REFERENCE["returns"]["inputs"].items()}
    values, ended = reference["values"], reference["done"].astype(bool)
    next_values = np.vstack([values[1:], reference["next_value"]]) * ~ended
    trace = case["gae_lambda"] if case["use_gae"] else 1
    advantages = estimate_advantages(
        reference["rewards"], values, next_values, ended, case["gamma"], trace
    )
    expected = case["expected"]
    close(advantages, expected["advantages"])
    close(advantages + values, expected["returns"])
    close(standardise(advantages, np.ones_like(ended)), expected["normalized_advantages"])


@pytest.mark.parametrize(
    ("name", "case"), [(name, case) for name in ("ppo", "a2c") for case in REFERENCE[name]["cases"]]
)
def test_policy_gradient_losses(name, case):
    reference = case["params"]
    config = Config(
        losses={name: 1},
        clip=reference.get("clip_param", 0.1),
        clip_values=reference.get("use_clipped_value_loss", True),
        value_weight=reference["value_loss_coef"],
        entropy_weight=reference["entropy_coef"] or 1e-12,  # At 0 the entropy is not worked out.
    )
    raw = (
        {} if reference.get("normalize_advantage", True) else {"standardised": BATCH["advantages"]}
    )
    actual = losses_and_gradients(config, **raw)
    actual |= {
        f"{name}_total": actual["loss"],
        "action": actual[name],
        "entropy": -actual["entropy"],
    }
    for key, expected in case["expected"].items():
        close(actual[key], expected)


@pytest.mark.parametrize("case", REFERENCE["imitation"]["cases"])
def test_imitation(case):
    valid = torch.tensor(case["expert_valid"]).float()
    if "expert_policy" in case:
        labels = torch.tensor(case["expert_policy"])
    else:
        actions = torch.tensor(case["expert_actions"])[..., None]
        labels = (actions == torch.arange(BATCH["logits"].shape[-1])).float()
    weights = valid / valid.sum().clamp(min=1)
    actual = losses_and_gradients(Config(losses={"imitation": 1}), labels=labels, labelled=weights)
    actual["expert_cross_entropy"] = actual["imitation"]
    for key in case["expected"].keys() - {"logged"}:
        close(actual[key], case["expected"][key])


def test_test_aggregation():
    reference = REFERENCE["test_aggregation"]
    evaluation = score(dict(enumerate(record for part in reference["workers"] for record in part)))
    result = reference["expected"]["result"]
    means = {key.split("/")[1]: mean for key, mean in result.items() if "/" in key}
    assert evaluation.means == pytest.approx({**means, "num_tasks_evaled": len(result["tasks"])})
    assert evaluation.tasks == result["tasks"]


def test_weighted_means():
    reference, means = REFERENCE["weighted_means"], Means()
    for part in reference["parts"]:
        for key, mean in part["means"].items():
            means.add({key: mean}, part["counts"][key])
    assert means.merged() == pytest.approx(reference["expected"]["means"])


def test_linear_decay():
    reference = REFERENCE["linear_decay"]
    line = reference["params"]
    config = Config(steps=line["steps"], teacher_forcing=[line["startp"], line["endp"]])
    close([config.teacher_probability(step) for step in reference["at"]], reference["expected"])


def test_checkpoint_selection():
    reference = REFERENCE["checkpoint_selection"]
    assert nearest_multiples(reference["steps"], reference["interval"]) == reference["expected"]

"""The losses: PPO (Schulman et al. 2017), A2C (Mnih et al. 2016), value and imitation.

To add a term, write a function like these and name it in `LOSSES`. `--losses.NAME WEIGHT` then
trains and logs it. A term is a sum over steps, weighted by `batch.real`, `batch.on_policy` or
`batch.labelled`. Those weights turn the sum into a mean over the whole minibatch.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from recipes.rl.config import Config, plan_stages
from recipes.rl.data.rollouts import Rollout
from recipes.rl.networks.distributions import distribution_for
from toolkit import require


class Prediction(NamedTuple):
    """The network's outputs for a minibatch, and how far they may move from the rollout's."""

    dist_params: Tensor
    """Any normalised logits, and then any Gaussian's means and log standard deviations."""
    values: Tensor
    clip: float
    """PPO's clip range at this step, after any decay."""
    auxiliary: Tensor | None = None
    """The loss of `network.auxiliary_loss`."""


def ppo_loss(prediction: Prediction, batch: Rollout, config: Config) -> Tensor:
    """Return the negated clipped objective. Steps that the expert took do not count."""
    log_probs = distribution_for(config.spaces).log_prob(prediction.dist_params, batch.actions)
    # An expert's action may be so unlikely that its ratio overflows, and 0 × inf is NaN.
    ratios = (log_probs - batch.log_probs).clamp(max=20).exp()
    costs, clip = -batch.standardised * batch.on_policy, prediction.clip
    # PPO takes the larger loss. Where that is the clipped one, there is no gradient.
    unclipped, clipped = ratios * costs, ratios.detach().clamp(1 - clip, 1 + clip) * costs
    return unclipped.where(unclipped >= clipped, clipped).sum()


def a2c_loss(prediction: Prediction, batch: Rollout, config: Config) -> Tensor:
    """Return the plain policy-gradient loss. Steps that the expert took do not count."""
    log_probs = distribution_for(config.spaces).log_prob(prediction.dist_params, batch.actions)
    return (log_probs * (-batch.advantages * batch.on_policy)).sum()


def value_loss(
    prediction: Prediction, batch: Rollout, config: Config, clips: bool = True
) -> Tensor:
    """Return half the values' squared error, with PPO's value clipping if the config asks."""
    errors = F.mse_loss(prediction.values, batch.returns, reduction="none")
    if clips and config.clip_values:
        low, high = batch.values - prediction.clip, batch.values + prediction.clip
        clipped = prediction.values.clamp(low, high)
        errors = torch.maximum(errors, F.mse_loss(clipped, batch.returns, reduction="none"))
    return (errors * (batch.real / 2)).sum()


def imitation_loss(prediction: Prediction, batch: Rollout, config: Config) -> Tensor:
    """Return the cross-entropy to the expert's labels."""
    errors = distribution_for(config.spaces).cross_entropy(prediction.dist_params, batch.labels)
    return (errors * batch.labelled).sum()


LOSSES: dict[str, Callable[[Prediction, Rollout, Config], Tensor]] = {
    "ppo": ppo_loss,
    "a2c": a2c_loss,
    "value": value_loss,
    "imitation": imitation_loss,
}


def check_losses(config: Config) -> None:
    """Refuse a misnamed loss in any stage, and demonstrations that no stage learns from."""
    logged = {"loss", "entropy", "demonstrations", "grad_norm", "teacher_ratio"}
    taken = LOSSES.keys() & (logged | {"auxiliary"} if config.network.auxiliary_loss else logged)
    require(not taken, f"the recipe already logs {', '.join(taken)}; rename it in LOSSES")
    known = [*LOSSES, "demonstrations"]  # That is `imitation`, on recorded episodes.
    weights = [pair for stage in (*plan_stages(config), config) for pair in stage.losses.items()]
    for name, _ in weights:
        require(name in known, f"losses has no {name}; choose from {', '.join(known)}")
    require(
        not config.data or any(name == "demonstrations" and weight for name, weight in weights),
        "no loss uses --data; to imitate it, add --losses.demonstrations 1",
    )


def policy_losses(prediction: Prediction, batch: Rollout, config: Config) -> dict[str, Tensor]:
    """Return the weighted sum as "loss", and each term before its weight."""
    terms, totals = {}, []
    for name, weight in config.live_losses.items():
        total = terms[name] = LOSSES[name](prediction, batch, config)
        if name in ("ppo", "a2c"):  # Actor-critic methods add a value loss and an entropy bonus.
            terms["value"] = value_loss(prediction, batch, config, clips=name == "ppo")
            total = total.add(terms["value"], alpha=config.value_weight)
            if config.entropy_weight:
                entropies = distribution_for(config.spaces).entropy(prediction.dist_params)
                terms["entropy"] = (entropies * batch.real).sum()
                total = total.sub(terms["entropy"], alpha=config.entropy_weight)
        totals.append(total if weight == 1 else weight * total)
    if prediction.auxiliary is not None:
        terms["auxiliary"] = prediction.auxiliary
        totals.append(config.auxiliary_weight * prediction.auxiliary)
    return {"loss": sum(totals[1:], totals[0]), **terms}

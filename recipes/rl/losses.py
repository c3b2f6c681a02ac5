"""PPO (Schulman et al. 2017), A2C (Mnih et al. 2016) and imitation."""

import torch
from torch import Tensor
from torch.nn import functional as F

from recipes.rl.config import Config
from recipes.rl.networks.distributions import distribution_for
from recipes.rl.rollouts import Rollout


def policy_losses(
    choices: Tensor, values: Tensor, batch: Rollout, config: Config, clip: float
) -> dict[str, Tensor]:
    """The weighted sum as "loss", and its terms. The batch's weights turn sums into means.

    Actions that the expert chose say nothing of the policy's own, so they count for the value and
    for imitation, but not for a policy gradient.
    """
    distribution = distribution_for(config.spaces)
    terms, totals = {}, []
    for name, weight in config.live_losses.items():
        if name == "imitation":
            errors = distribution.cross_entropy(choices, batch.labels)
            total = terms["imitation"] = (errors * batch.labelled).sum()
        else:
            limit = clip if config.clip_values and name != "a2c" else None
            total = terms["value"] = _value_loss(values, batch, limit)
        if name in ("ppo", "a2c"):
            log_probs = distribution.log_prob(choices, batch.actions)
            terms[name] = _ppo(log_probs, batch, clip) if name == "ppo" else _a2c(log_probs, batch)
            total = terms[name].add(total, alpha=config.value_weight)
        if name in ("ppo", "a2c") and config.entropy_weight:
            terms["entropy"] = (distribution.entropy(choices) * batch.real).sum()
            total = total.sub(terms["entropy"], alpha=config.entropy_weight)
        totals.append(total if weight == 1 else weight * total)
    return {"loss": sum(totals[1:], totals[0]), **terms}


def _ppo(log_probs: Tensor, batch: Rollout, clip: float) -> Tensor:
    # An expert's action may be so unlikely that its ratio overflows, and 0 × inf is NaN.
    ratios = (log_probs - batch.log_probs).clamp(max=20).exp()
    costs = -batch.standardised * batch.own
    # The pessimistic bound. Where the clipped term is the worse one, it has no gradient.
    unclipped, clipped = ratios * costs, ratios.detach().clamp(1 - clip, 1 + clip) * costs
    return unclipped.where(unclipped >= clipped, clipped).sum()


def _a2c(log_probs: Tensor, batch: Rollout) -> Tensor:
    return (log_probs * (-batch.advantages * batch.own)).sum()


def _value_loss(values: Tensor, batch: Rollout, clip: float | None) -> Tensor:
    errors = F.mse_loss(values, batch.returns, reduction="none")
    if clip is not None:
        nearby = values.clamp(batch.values - clip, batch.values + clip)
        errors = torch.maximum(errors, F.mse_loss(nearby, batch.returns, reduction="none"))
    return (errors * (batch.real / 2)).sum()

"""A fast form of PPO for the smallest policies on a CPU: no autograd and no modules.

For two small perceptrons, calling modules and replaying a graph cost more than the arithmetic. This
form is first compared with the plain code, so an edited network or loss turns it off.
"""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from recipes.rl.config import Config
from recipes.rl.data.rollouts import Rollout
from recipes.rl.networks.actor_critic import Act, ActorCritic
from recipes.rl.networks.distributions import Categorical
from recipes.rl.spaces import MASK, Observations
from toolkit import Run, logger
from toolkit.data import preserved_globals, seed_globals

Backward = Callable[[Any, Rollout, float, Accelerator, Config], dict[str, Tensor]]
_PROBE_STEPS, _PROBE_CLIP = 512, 0.3


class Passes(NamedTuple):
    """How a policy acts, and how it gets a micro-batch's losses and gradients."""

    act: Act | None
    """None for the network's own `step`."""
    backward: Backward


def fastest_passes(plain: Backward, model: Any, run: Run[Config]) -> Passes:
    """The closed form if it suits the run and gives what `plain` gives, and else the plain code."""
    if not _suits(model, run):
        return Passes(None, plain)
    if not _agrees(plain, model, run):
        logger.info("the network or the losses are edited, so PPO's gradient comes from autograd")
        return Passes(None, plain)
    fast, parameters = ClosedForm(model), list(model.parameters())

    def backward(
        model: Any, batch: Rollout, clip: float, accelerator: Accelerator, config: Config
    ) -> dict[str, Tensor]:
        # Demonstrations come with a config of their own.
        if config is run.config and all(parameter.requires_grad for parameter in parameters):
            return fast.backward(batch, clip, config)
        return plain(model, batch, clip, accelerator, config)

    return Passes(fast.act, backward)


def _suits(model: Any, run: Run[Config]) -> bool:
    config = run.config
    return (
        type(model) is ActorCritic  # Not so under DDP.
        and type(model.head) is Categorical
        and not (model.memory or model.auxiliary or config.network.encoder)
        and all(name.startswith("twins.") for name, _ in model.named_parameters())
        and (run.device.type, run.performance.precision) == ("cpu", "fp32")
        and (config.live_losses, config.accumulate) == ({"ppo": 1}, 1)
        and not (config.plain or config.clip_values)
        # It rounds differently, and a run of format version 1 resumes to the same bits.
    )


def _agrees(plain: Backward, model: ActorCritic, run: Run[Config]) -> bool:
    """Compare the two at random weights, on random steps that fall on both sides of the clip."""
    with preserved_globals():
        seed_globals(0, "probe")
        batch, first = _random_batch(run.config), copy.deepcopy(model)
        for parameter in first.parameters():
            torch.nn.init.normal_(parameter, std=max(parameter.shape[1:]) ** -0.5)
        second = copy.deepcopy(first)
        for parameter in (*first.parameters(), *second.parameters()):
            parameter.grad = torch.zeros_like(parameter)
        try:
            expected = plain(first, batch, _PROBE_CLIP, run.accelerator, run.config)
            fast = ClosedForm(second)
            losses = fast.backward(batch, _PROBE_CLIP, run.config)
            seen = {name: values[0].numpy() for name, values in batch.observations.items()}
            inputs = seen, batch.state[0], batch.starts[0].numpy()
            outputs: Any = zip(fast.act(*inputs), first.eval().step(*inputs), strict=True)
        except Exception:  # Edited code need not accept the probe.
            return False
    acts_alike = all(np.allclose(got, wanted, rtol=1e-5, atol=1e-5) for got, wanted in outputs)
    if not acts_alike or losses.keys() != expected.keys():
        return False
    pairs: list[Any] = [(losses[name], expected[name].detach()) for name in losses]
    for actual, wanted in zip(second.parameters(), first.parameters(), strict=True):
        pairs += zip(actual.grad, wanted.grad, strict=True)  # type: ignore[arg-type]
    return all((actual - wanted).norm() <= 2e-5 * wanted.norm() + 1e-7 for actual, wanted in pairs)


def _random_batch(config: Config) -> Rollout:
    spaces, shape = config.spaces, (1, _PROBE_STEPS)
    observations = {name: torch.from_numpy(x) for name, x in spaces.blank(*shape).items()}
    for name, source in spaces.inputs.items():
        values = observations[name]
        if source.kind == "codes":
            sizes, starts = torch.tensor(source.sizes), torch.tensor(source.starts)
            values.copy_((torch.rand(values.shape) * sizes).floor() + starts)
        else:
            values.normal_(std=3) if values.is_floating_point() else values.random_(2)
    actions = torch.randint(spaces.actions, shape)
    if spaces.masked:
        observations[MASK].random_(2).scatter_(-1, actions[..., None], True)
    numbers: dict[str, Any] = {f.name: 3 * torch.randn(shape) for f in dataclasses.fields(Rollout)}
    numbers |= {name: torch.rand(shape) / _PROBE_STEPS for name in ("real", "on_policy")}
    return dataclasses.replace(
        Rollout(**numbers),
        observations=observations,
        state=torch.zeros(*shape, 0),
        starts=torch.rand(shape) < 0.5,
        actions=actions,
        log_probs=torch.randn(shape) - np.log(spaces.actions),
    )


class ClosedForm:
    """The passes of an `ActorCritic` whose only weights are its twin perceptrons."""

    def __init__(self, model: ActorCritic) -> None:
        parameters: list[Any] = list(model.twins.parameters())
        self._encode = model.encode
        self._layers = list(zip(parameters[::2], parameters[1::2], strict=True))

    def _forward(self, observations: dict[str, Tensor]) -> tuple[list[Tensor], np.ndarray]:
        """Each layer's input, and the outputs `[2, actions, steps]`, with normalised logits."""
        inputs = [self._encode(observations).mT.expand(2, -1, -1)]
        for weight, bias in self._layers[:-1]:
            inputs.append(torch.baddbmm(bias, weight, inputs[-1]).tanh_())
        weight, bias = self._layers[-1]
        outputs = torch.baddbmm(bias, weight, inputs[-1]).numpy()
        logits = outputs[0]
        if MASK in observations:
            logits[~observations[MASK].numpy()[0].T] = -1e9
        logits -= logits.max(0)
        logits -= np.log(np.exp(logits).sum(0))
        return inputs, outputs

    @torch.inference_mode()
    def act(
        self, observations: Observations, state: Tensor, starts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Tensor]:
        tensors = {name: torch.from_numpy(array[None]) for name, array in observations.items()}
        _, outputs = self._forward(tensors)
        return outputs[0].T, outputs[1, 0], state

    @torch.inference_mode()
    def backward(self, batch: Rollout, clip: float, config: Config) -> dict[str, Tensor]:
        """Add PPO's gradient to the parameters' `.grad`, and return the losses."""
        inputs, outputs = self._forward(batch.observations)
        losses, gradient = _losses(outputs, batch, clip, config)
        for weight, bias in reversed(self._layers):
            hidden = inputs.pop()
            weight.grad.baddbmm_(gradient, hidden.mT)
            bias.grad.add_(gradient.sum(-1, keepdim=True))
            if inputs:
                gradient = torch.bmm(weight.mT, gradient)
                torch.ops.aten.tanh_backward.grad_input(gradient, hidden, grad_input=gradient)
        values = torch.from_numpy(np.array([*losses.values()]))
        return dict(zip(losses, values.unbind(), strict=True))


def _losses(
    outputs: np.ndarray, batch: Rollout, clip: float, config: Config
) -> tuple[dict[str, Any], Tensor]:
    """The losses, and the gradient of their total in the last layer's outputs."""
    logits, values, real = outputs[0], outputs[1, 0], batch.real.numpy()[0]
    probabilities = np.exp(logits)
    is_taken = np.arange(len(logits))[:, None] == batch.actions.numpy()

    log_ratios = (logits * is_taken).sum(0) - batch.log_probs.numpy()[0]
    ratios = np.exp(np.minimum(log_ratios, 20))
    costs = -(batch.standardised.numpy() * batch.on_policy.numpy())[0]
    unclipped, clipped = ratios * costs, ratios.clip(1 - clip, 1 + clip) * costs
    errors = values - batch.returns.numpy()[0]
    losses = {"ppo": np.maximum(unclipped, clipped).sum(), "value": (errors**2 * real).sum() / 2}
    total = losses["ppo"] + config.value_weight * losses["value"]

    gradient = np.zeros_like(outputs)
    has_gradient = (unclipped >= clipped) & (log_ratios <= 20)
    gradient[0] = unclipped * has_gradient * (is_taken - probabilities)
    gradient[1, 0] = config.value_weight * errors * real
    if config.entropy_weight:
        entropies = -(probabilities * logits).sum(0)
        losses["entropy"] = (entropies * real).sum()
        total -= config.entropy_weight * losses["entropy"]
        gradient[0] += config.entropy_weight * real * probabilities * (logits + entropies)
    return {"loss": total, **losses}, torch.from_numpy(gradient)

"""Gradient clipping and Adam on one flat tensor.

For a policy of a few thousand weights, `clip_grad_norm_` and `torch.optim.Adam` spend a fifth of an
update on bookkeeping. These are the same sums in a dozen operations.
"""

import math

import torch
from torch import Tensor, nn

_BETAS, _EPSILON = (0.9, 0.999), 1e-5


class FlatAdam(torch.optim.Optimizer):
    """Makes a module's parameters, and their gradients, views of one tensor each.

    Build it once the module is prepared, because moving the module would undo the views.
    """

    def __init__(self, module: nn.Module, clip_norm: float = 0.0) -> None:
        parameters = list(module.parameters())
        self._weights = nn.utils.parameters_to_vector(parameters).detach()
        self._weights.grad = self._gradient = torch.zeros_like(self._weights)
        sizes = [parameter.numel() for parameter in parameters]
        pieces = self._weights.split(sizes), self._gradient.split(sizes)
        for parameter, weights, gradient in zip(parameters, *pieces, strict=True):
            parameter.data, parameter.grad = weights.view_as(parameter), gradient.view_as(parameter)
        super().__init__([self._weights], {"lr": 1e-3})
        mean, square = self._gradient.clone(), self._gradient.clone()
        self.state[self._weights] = {"step": 0, "mean": mean, "square": square, "norm": mean.sum()}
        self._clip_norm = clip_norm

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        gradient, state = self._gradient, self.state[self._weights]
        norm = state["norm"] = torch.linalg.vector_norm(gradient)
        if self._clip_norm:
            gradient.div_((norm / self._clip_norm).clamp_(min=1))
        state["step"] += 1
        first, second = (1 - beta ** state["step"] for beta in _BETAS)
        mean = state["mean"].lerp_(gradient, 1 - _BETAS[0])
        square = state["square"].lerp_(gradient.square_(), 1 - _BETAS[1])
        rate = self.param_groups[0]["lr"] * math.sqrt(second) / first
        self._weights.addcdiv_(mean, square.sqrt().add_(_EPSILON * math.sqrt(second)), value=-rate)

    def zero_grad(self, set_to_none: bool = False) -> None:
        self._gradient.zero_()


def last_norm(optimizer: torch.optim.Optimizer) -> Tensor:
    """The latest gradient's norm before clipping, from a `FlatAdam`, wrapped or not."""
    (state,) = optimizer.state.values()
    return state["norm"]

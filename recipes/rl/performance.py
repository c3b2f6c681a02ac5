"""Speed-ups: compiled image encoders, and gradient clipping and Adam on one flat tensor."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from recipes.rl.networks.encoders import Pixels
from toolkit import require
from toolkit.performance import Performance

_BETAS, _EPSILON = (0.9, 0.999), 1e-5


def optimize(model: nn.Module, performance: Performance) -> nn.Module:
    """Compile the model's image encoders in place. Its other parts are too small to gain."""
    performance.compile_regions(model, Pixels)
    return model


class FlatAdam(torch.optim.Optimizer):
    """Gradient clipping and Adam, with all parameters and gradients as views of two tensors.

    For a policy of a few thousand weights, `clip_grad_norm_` and `torch.optim.Adam` spend a fifth
    of an update on bookkeeping. This is the same arithmetic in a dozen operations. A frozen
    parameter never moves, and an unused one has a zero gradient, as it has in PyTorch after
    `zero_grad(set_to_none=False)`. Build it after `prepare`, as moving the module undoes the views.
    """

    def __init__(self, module: nn.Module, clip_norm: float = 0.0) -> None:
        parameters = list(module.parameters())
        spans = sorted((parameter.data_ptr(), parameter.nbytes) for parameter in parameters)
        overlaps = any(start + size > after for (start, size), (after, _) in pairwise(spans))
        is_uniform = len({parameter.dtype for parameter in parameters}) == 1
        require(
            is_uniform and not overlaps,
            "FlatAdam needs parameters of one dtype that share no memory; tie weights by "
            "assigning the same Parameter to both layers",
        )
        self._weights = nn.utils.parameters_to_vector(parameters).detach()
        self._weights.grad = self._gradient = torch.zeros_like(self._weights)
        self._sizes = [parameter.numel() for parameter in parameters]
        pieces = self._weights.split(self._sizes), self._gradient.split(self._sizes)
        for parameter, weights, gradient in zip(parameters, *pieces, strict=True):
            parameter.data, parameter.grad = weights.view_as(parameter), gradient.view_as(parameter)
        self._views = [
            (parameter, parameter.data_ptr(), parameter.grad) for parameter in parameters
        ]
        super().__init__([self._weights], {"lr": 1e-3})
        mean, square = self._gradient.clone(), self._gradient.clone()
        self.state[self._weights] = {"step": 0, "mean": mean, "square": square, "norm": mean.sum()}
        self._clip_norm = clip_norm

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        gradient, state = self._gradient, self.state[self._weights]
        for index, (parameter, address, view) in enumerate(self._views):
            require(
                parameter.grad is view and parameter.data_ptr() == address,
                "a parameter or its gradient was replaced, so FlatAdam no longer trains it; "
                "use optimizer.zero_grad(), and move the model before building the optimiser",
            )
            if not parameter.requires_grad:  # Or momentum from before the freeze would move it.
                state["mean"].split(self._sizes)[index].zero_()
        norm = state["norm"] = torch.linalg.vector_norm(gradient)
        if self._clip_norm:
            gradient.div_((norm / self._clip_norm).clamp_(min=1))
        state["step"] += 1
        first, second = (1 - beta ** state["step"] for beta in _BETAS)
        mean = state["mean"].lerp_(gradient, 1 - _BETAS[0])
        square = state["square"].lerp_(gradient.square_(), 1 - _BETAS[1])
        step_size = self.param_groups[0]["lr"] * math.sqrt(second) / first
        denominator = square.sqrt().add_(_EPSILON * math.sqrt(second))
        self._weights.addcdiv_(mean, denominator, value=-step_size)

    def zero_grad(self, set_to_none: bool = False) -> None:
        self._gradient.zero_()


def last_norm(optimizer: torch.optim.Optimizer) -> Tensor:
    """The latest gradient's norm before clipping, from a `FlatAdam`, wrapped or not."""
    (state,) = optimizer.state.values()
    return state["norm"]

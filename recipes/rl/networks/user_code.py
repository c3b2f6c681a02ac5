"""Building the encoder and the auxiliary loss that a user names."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recipes.rl.envs.guard import cause_of
from recipes.rl.spaces import Input, Spaces
from toolkit import UserError, evaluating, require
from toolkit.config import import_user_callable


@contextmanager
def _running(what: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{what} crashed with {cause_of(error)}") from error


def user_encoder(factory: str, name: str, source: Input) -> tuple[nn.Module, int] | None:
    """What `factory` builds for the input `name`, if anything, and how many features it gives."""
    build, what = import_user_callable(factory, "the encoder"), f"the encoder {factory}"
    with _running(what):
        encoder = build(name, source)
        if encoder is None:
            return None
        require(isinstance(encoder, nn.Module), f"{what} must return an nn.Module or None")
        with evaluating(encoder):
            features = encoder(torch.from_numpy(np.zeros((2, *source.shape), source.dtype)))
    require(
        isinstance(features, Tensor) and features.ndim == 2 and len(features) == 2,
        f"{what} must turn `{name}`, of shape [batch, *{source.shape}], into [batch, features]",
    )
    return encoder, features.shape[1]


class AuxiliaryLoss(nn.Module):
    """A user's function, or a user's module class whose weights then train with the policy."""

    def __init__(self, name: str, features: int, spaces: Spaces) -> None:
        super().__init__()
        self._what = f"the auxiliary loss {name}"
        found: Any = import_user_callable(name, "the auxiliary loss")
        is_class = isinstance(found, type)
        with _running(self._what):
            loss = found(features, spaces) if is_class else found
        self.loss: Callable[[Tensor, Any], Tensor] = loss

    def forward(self, features: Tensor, batch: Any) -> Tensor:
        """The mean over the minibatch's real steps, for any number of processes."""
        with _running(self._what):
            losses = self.loss(features, batch)
        require(
            isinstance(losses, Tensor) and losses.shape == batch.real.shape,
            f"{self._what} must return a loss for each step, in the shape [time, environments]",
        )
        return (losses * batch.real).sum()

"""Which of a network's tensors its file holds: tied ones once, and frozen ones only if wanted."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.checkpoint.shards import is_sharded
from toolkit.checkpoint.weights import (
    Weights,
    load_weights,
    plain_key,
    read_layout,
    read_safetensors,
)
from toolkit.data.fingerprints import content_digest
from toolkit.ema import unwrapped
from toolkit.errors import require

_SAMPLED_VALUES = 1024


@dataclass(frozen=True)
class TrainableOnly:
    module: nn.Module


def trainable_only(model: nn.Module) -> TrainableOnly:
    """For `run.resume`: save the parameters of `model` that train, and its buffers.

    Frozen parameters are left out, so every launch must build them alike before `run.resume`.
    A checkpoint holds their checksums, and refuses a network whose frozen weights differ.

    Example:
        run.resume(model=trainable_only(model), optimizer=optimizer)
    """
    return TrainableOnly(model)


class Network:
    """A module in a checkpoint. With sharded tensors, every process must make the same calls."""

    def __init__(self, network: nn.Module | TrainableOnly) -> None:
        self.module = network.module if isinstance(network, TrainableOnly) else network
        self._base = self._frozen_checksums() if isinstance(network, TrainableOnly) else {}

    def tensors(self) -> Weights:
        state = unwrapped(self.module).state_dict()
        return {plain_key(key): tensor for key, tensor in state.items()}

    def buffers(self) -> Weights:
        names = {plain_key(name) for name, _ in unwrapped(self.module).named_buffers()}
        return {key: tensor for key, tensor in self.tensors().items() if key in names}

    def ties(self) -> dict[str, str]:
        """For each further name of a parameter, its first."""
        first_keys: dict[int, str] = {}
        return {
            key: first
            for key, parameter in self._parameters().items()
            if (first := first_keys.setdefault(id(parameter), key)) != key
        }

    def to_save(self) -> tuple[Weights, dict[str, Any]]:
        """The live tensors to write, and the layout that accounts for the others."""
        tensors = self.tensors()
        # One that has changed since the launch began is saved, frozen or not.
        checksums = self._frozen_checksums() if self._base else {}
        frozen = {key: value for key, value in checksums.items() if self._base.get(key) == value}
        tied = {
            key: first
            for key, first in self.ties().items()
            if key in tensors and first in tensors and key not in frozen
        }
        kept = {
            key: value for key, value in tensors.items() if key not in frozen and key not in tied
        }
        sharded = [key for key, tensor in kept.items() if is_sharded(tensor)]
        layout = {"frozen": frozen, "tied": tied, "sharded": sharded}
        return kept, {kind: entries for kind, entries in layout.items() if entries}

    def load(self, path: Path) -> None:
        current = self.tensors()
        frozen = read_layout(path).get("frozen", {})
        for key, checksum in frozen.items():
            require(
                key in current and _checksum(current[key]) == checksum,
                f"{path} holds only what was trained, and the frozen {key} is not what it was "
                "trained with. Build the same base, in the same dtype, on every launch",
            )
        weights = read_safetensors(path, current) | {key: current[key] for key in frozen}
        load_weights(self.module, weights, path)

    def _parameters(self) -> dict[str, nn.Parameter]:
        named = unwrapped(self.module).named_parameters(remove_duplicate=False)
        return {plain_key(name): parameter for name, parameter in named}

    def _frozen_checksums(self) -> dict[str, str]:
        tensors = self.tensors()
        return {
            key: _checksum(tensors[key])
            for key, parameter in self._parameters().items()
            if key in tensors and not parameter.requires_grad
        }


def _checksum(tensor: Any) -> str:
    """The sum of the bits, and a sample of the values. A large base is never copied to the host."""
    values: Tensor = (tensor.full_tensor() if is_sharded(tensor) else tensor).reshape(-1)
    bits = values.contiguous().view(torch.int32 if values.nbytes % 4 == 0 else torch.uint8)
    sample = values[:: len(values) // _SAMPLED_VALUES + 1]
    return content_digest([list(tensor.shape), bits.sum(dtype=torch.int64), sample])

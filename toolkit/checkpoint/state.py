"""Everything that a checkpoint holds, and how it gets there and back."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from toolkit.checkpoint.storage import atomic_checkpoint
from toolkit.checkpoint.weights import Weights, load_weights, weights_of
from toolkit.config.loading import CONFIG_FILE
from toolkit.distributed import processes
from toolkit.errors import UserError, require

STATE_FILE = "state.pt"
# Optimiser options that depend on this launch's device, so a checkpoint must not restore them.
_KERNEL_OPTIONS = ("capturable", "foreach", "fused")


@dataclass
class Snapshot:
    weights: dict[str, Weights]
    state: dict[str, Any]

    def write(self, folder: Path, config: str, manifest: dict[str, Any]) -> None:
        for name, weights in self.weights.items():
            for key, tensor in weights.items():
                # Integer buffers cannot be NaN, and -inf is a fair value for a fixed mask.
                require(
                    not tensor.is_floating_point()
                    or not (tensor.isnan() | tensor.isposinf()).any(),
                    f"{name}.{key} is not finite at step {manifest['step']}, so it was not saved. "
                    "Earlier checkpoints are intact",
                )
        try:
            with atomic_checkpoint(folder, manifest) as partial:
                for name, weights in self.weights.items():
                    (partial / f"{name}.safetensors").write_bytes(safetensors.torch.save(weights))
                with (partial / STATE_FILE).open("wb") as file:
                    torch.save(self.state, file)
                (partial / CONFIG_FILE).write_text(config, encoding="utf-8")
        except (OSError, RuntimeError) as error:  # torch.save reports a full disk as the latter.
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise UserError(
                f"could not save {folder}: {cause}. Earlier checkpoints are intact"
            ) from None


class TrainingState:
    """Named networks, and other objects with `state_dict` and `load_state_dict`.

    Each network gets its own safetensors file. The rest may hold only tensors, containers and
    scalars, so that loading runs no code. Their methods are called on every process, and what the
    main process returns is saved.
    """

    def __init__(self, objects: Mapping[str, Any]) -> None:
        present = {name: value for name, value in objects.items() if value is not None}
        self.modules = {
            name: value for name, value in present.items() if isinstance(value, nn.Module)
        }
        self._others = {name: value for name, value in present.items() if name not in self.modules}
        self._unclaimed: dict[str, Any] = {}

    def add(self, name: str, stateful: Any) -> None:
        """An object that joins after `load`. It takes its saved state, if there is one."""
        self._others[name] = stateful
        if name in self._unclaimed:
            stateful.load_state_dict(self._unclaimed.pop(name))

    def snapshot(self) -> Snapshot:
        """A copy on the host, safe from further training."""
        state = {name: stateful.state_dict() for name, stateful in self._others.items()}
        if processes.rank():
            return Snapshot({}, {})
        weights = {name: weights_of(module) for name, module in self.modules.items()}
        return Snapshot(weights, _on_host(state))

    def load_weights(self, folder: Path) -> None:
        for name, module in self.modules.items():
            path = folder / f"{name}.safetensors"
            require(path.is_file(), f"{folder} holds no {name} weights")
            load_weights(module, safetensors.torch.load_file(path), path)

    def load(self, folder: Path) -> None:
        self.load_weights(folder)
        require(
            (folder / STATE_FILE).is_file(),
            f"{folder} holds weights but no training state; start from it with --init",
        )
        saved = torch.load(folder / STATE_FILE, map_location="cpu", weights_only=True)
        self._unclaimed = {name: state for name, state in saved.items() if name not in self._others}
        for name, stateful in self._others.items():
            if name == "scaler" and name not in saved:
                continue  # The precision changed to fp16.
            require(name in saved, f"{folder} holds no state for {name}")
            if isinstance(stateful, torch.optim.Optimizer):
                load_optimizer(stateful, saved[name])
            else:
                stateful.load_state_dict(saved[name])


def load_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Load the state dict `saved` into `optimizer`, keeping this launch's choice of kernels."""
    for group, current in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        group.update(
            {key: current[key] for key in _KERNEL_OPTIONS if key in current}, lr=float(group["lr"])
        )
    optimizer.load_state_dict(saved)
    # Fused kernels need each moment laid out in memory like its parameter.
    for parameter, moments in optimizer.state.items():
        for key, moment in moments.items():
            if torch.is_tensor(moment) and moment.ndim > 1 and moment.shape == parameter.shape:
                moments[key] = torch.empty_like(parameter).copy_(moment)


def _on_host(value: Any) -> Any:
    if torch.is_tensor(value):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, dict):
        return {key: _on_host(item) for key, item in value.items()}
    return type(value)(map(_on_host, value)) if type(value) in (list, tuple) else value

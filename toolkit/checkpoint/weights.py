"""Weights on disk: our safetensors files, and other projects' pickles read without running them."""

import json
import pickle
import types
import warnings
import zipfile
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from toolkit.checkpoint.plain_state import as_bytes, from_bytes, on_host
from toolkit.checkpoint.shards import is_sharded, laid_out_like, read_shards
from toolkit.data.fingerprints import content_digest
from toolkit.errors import UserError, require
from toolkit.files import user_path
from toolkit.updates import unwrapped

Weights = dict[str, Tensor]

_LAYOUT = "steadyloop_layout"
_TENSOR_PARTS = {
    ("collections", "OrderedDict"),
    ("torch", "Size"),
    ("torch._utils", "_rebuild_parameter"),
    ("torch._utils", "_rebuild_tensor_v2"),
}
_SAMPLED_VALUES = 1024


def plain_key(key: str) -> str:
    """Strip the wrappers of compilation and activation checkpointing from `key`."""
    return key.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def copy_to_host(weights: Mapping[str, Any]) -> Weights:
    """Copy a state dict, with any extra state, but without lazy layers that have yet to run."""
    return {
        plain_key(key): value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        if torch.is_tensor(value)
        else on_host(value, key)
        for key, value in weights.items()
        if not is_lazy(value)
    }


def weights_of(module: nn.Module) -> Weights:
    """Copy a module's weights to the CPU, under keys with no trace of DDP or compilation."""
    return copy_to_host(unwrapped(module).state_dict())


def to_safetensors(weights: Weights, layout: Mapping[str, Any] | None) -> bytes:
    """Serialise `weights`.

    The layout names the tied, frozen and sharded tensors that are left out, and the extra state
    that is not a tensor.
    """
    if objects := {key: as_bytes(one) for key, one in weights.items() if not torch.is_tensor(one)}:
        weights, layout = weights | objects, {**(layout or {}), "objects": list(objects)}
    return safetensors.torch.save(weights, {_LAYOUT: json.dumps(layout)} if layout else None)


def read_layout(path: Path) -> dict[str, Any]:
    with safetensors.safe_open(path, "pt") as file:
        return json.loads((file.metadata() or {}).get(_LAYOUT, "{}"))


def read_safetensors(path: Path, models: Mapping[str, Tensor] | None = None) -> Weights:
    """Read a weights file, with tied tensors under each name.

    Sharded ones come whole, or sharded like `models`.
    """
    weights, layout = safetensors.torch.load_file(path), read_layout(path)
    places = {key: f"{path.stem}/{key}" for key in layout.get("sharded", ())}
    shards = read_shards(path.parent, {places[key]: (models or {}).get(key) for key in places})
    weights |= {key: shards[place] for key, place in places.items()}
    weights |= {key: from_bytes(weights[key], path) for key in layout.get("objects", ())}
    return weights | {key: weights[first] for key, first in layout.get("tied", {}).items()}


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], source: object) -> None:
    """Load strictly, or raise a `UserError` that says how the weights differ from the network.

    Args:
        module: The network, wrapped or not.
        weights: Its tensors by key.
        source: What the error calls them.
    """
    module = unwrapped(module)
    current = module.state_dict()
    keys = {plain_key(key): key for key in current}
    # Older files have no batch counters, and nothing here reads them.
    counters = {key: current[keys[key]] for key in keys if key.endswith("num_batches_tracked")}
    weights = {**counters, **weights}
    problems = [f"it lacks {key}" for key in keys if key not in weights]
    problems += [f"it has an extra {key}" for key in weights if key not in keys]
    misfits = [
        f"{name} has shape {list(weights[name].shape)}, not {list(current[key].shape)}"
        for name, key in keys.items()
        if name in weights and _has_other_shape(current[key], weights[name])
    ]
    if not problems:
        # Reusing the state dict keeps the layers' version numbers, which their loaders read.
        current |= {key: laid_out_like(weights[name], current[key]) for name, key in keys.items()}
        # Some layers, such as quantisation's observers, resize themselves as they load.
        with suppress(RuntimeError) if misfits else nullcontext():
            module.load_state_dict(current)
            return
    problems += misfits
    more = f", and {len(problems) - 2} more differences" if len(problems) > 2 else ""
    cause = "; ".join(problems[:2]) + more
    raise UserError(f"{source} does not fit this {type(module).__name__}: {cause}")


def _has_other_shape(current: Any, saved: Any) -> bool:
    have_shapes = all(torch.is_tensor(one) and not is_lazy(one) for one in (current, saved))
    return have_shapes and current.shape != saved.shape


def with_prefix(weights: Mapping[str, Any], prefix: str) -> Weights:
    """Return the entries of `weights` whose keys start with `prefix`, without it."""
    return {key[len(prefix) :]: value for key, value in weights.items() if key.startswith(prefix)}


class Inert:
    """A stand-in for any class or function that a pickle names. It drops what it is given."""

    dump_patches = False  # torch's old format asks this of every pickled network's class.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _drop(self, *args: Any, **kwargs: Any) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = extend = add = _drop


class InertUnpickler(pickle.Unpickler):
    """An unpickler that builds only containers, scalars and what is `allowed`."""

    allowed = _TENSOR_PARTS

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(module, name) if (module, name) in self.allowed else Inert


_INERT_PICKLE = types.SimpleNamespace(
    __name__="inert_pickle",
    Unpickler=InertUnpickler,
    load=lambda file, **options: InertUnpickler(file, **options).load(),
)


def read_weights_file(path: str | Path) -> dict[str, Any]:
    """Read the mapping in a safetensors or `torch.save` file, without running anything in it."""
    path = user_path(path)
    require(path.is_file(), f"the weights file {path} does not exist")
    try:
        if path.suffix.lower() == ".safetensors":
            return read_safetensors(path)
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                # torch.load would hand such a file to the TorchScript interpreter.
                if any(name.lower().endswith("constants.pkl") for name in archive.namelist()):
                    raise ValueError("it is a TorchScript program")
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, "cpu", pickle_module=_INERT_PICKLE, weights_only=False)
    except Exception as error:  # A damaged pickle can raise anything.
        cause = str(error).split(". ")[0] or type(error).__name__
        raise UserError(f"{path} cannot be read as weights: {cause}") from None
    require(isinstance(content, dict), f"{path} holds no state dict; save model.state_dict()")
    return content


@dataclass(frozen=True)
class TrainableOnly:
    module: nn.Module


def trainable_only(model: nn.Module) -> TrainableOnly:
    """Have `run.resume` save only the buffers of `model` and the parameters that train.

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
        """Return what may differ between processes: the buffers and any extra state."""
        names = {plain_key(name) for name, _ in unwrapped(self.module).named_buffers()}
        state = self.tensors()
        return {key: state[key] for key in state if key in names or key.endswith("_extra_state")}

    def ties(self) -> dict[str, str]:
        """Map each further name of a tied parameter to its first name."""
        first_keys: dict[int, str] = {}
        return {
            key: first
            for key, parameter in self.parameters().items()
            if (first := first_keys.setdefault(id(parameter), key)) != key
        }

    def to_save(self) -> tuple[Weights, dict[str, Any]]:
        """Return the live tensors to write, and the layout that accounts for the others."""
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

    def load(self, path: Path, buffers: Weights | None = None, is_own: bool = False) -> None:
        """Load a weights file.

        Args:
            path: The file.
            buffers: This process's own, which win over the file's.
            is_own: Whether this run saved it. Its buffers then take whatever size they had.
        """
        current = self.tensors()
        frozen = read_layout(path).get("frozen", {})
        for key, checksum in frozen.items():
            require(
                key in current and _checksum(current[key]) == checksum,
                f"{path} holds only what was trained, and the frozen {key} is not what it was "
                "trained with. Build the same base, in the same dtype, on every launch",
            )
        weights = read_safetensors(path, current) | {key: current[key] for key in frozen}
        unused = {key: tensor for key, tensor in current.items() if is_lazy(tensor)}
        weights = unused | weights | (buffers or {})
        self._resize_buffers(weights, only_empty=not is_own)
        load_weights(self.module, weights, path)

    def _resize_buffers(self, weights: Weights, only_empty: bool) -> None:
        devices = (one.device for one in chain(self.module.parameters(), self.module.buffers()))
        device = next(devices, None)
        for prefix, layer in self.layers().items():
            for name, buffer in layer._buffers.items():
                if (saved := weights.get(prefix + name)) is None:
                    continue
                if buffer is None:
                    setattr(layer, name, saved.to(device, copy=True))
                elif _has_other_shape(buffer, saved) and not (only_empty and buffer.numel()):
                    setattr(layer, name, saved.to(buffer.device, copy=True))

    def layers(self) -> dict[str, nn.Module]:
        """Return every module by the prefix of its keys."""
        named = unwrapped(self.module).named_modules(remove_duplicate=False)
        return {plain_key(f"{name}.".lstrip(".")): layer for name, layer in named}

    def parameters(self) -> dict[str, nn.Parameter]:
        named = unwrapped(self.module).named_parameters(remove_duplicate=False)
        return {plain_key(name): parameter for name, parameter in named}

    def _frozen_checksums(self) -> dict[str, str]:
        tensors = self.tensors()
        return {
            key: _checksum(tensors[key])
            for key, parameter in self.parameters().items()
            if key in tensors and not parameter.requires_grad and not is_lazy(parameter)
        }


def _checksum(tensor: Any) -> str:
    """Hash the sum of a tensor's bits and a sample of its values, with no copy to the host."""
    values: Tensor = (tensor.full_tensor() if is_sharded(tensor) else tensor).reshape(-1)
    bits = values.contiguous().view(torch.int32 if values.nbytes % 4 == 0 else torch.uint8)
    sample = values[:: len(values) // _SAMPLED_VALUES + 1]
    return content_digest([list(tensor.shape), bits.sum(dtype=torch.int64), sample])

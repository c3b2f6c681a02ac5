"""State other than weights, limited to what can be read back without running any code."""

import io
import pickle
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import torch

from toolkit.errors import UserError

_SCALARS = (bool, int, float, str, bytes, type(None))
_NUMPY_KINDS = "biufcSU"


class _Deque(deque):
    """A deque that pickles as one call, since torch's safe reader appends only to lists."""

    def __reduce__(self) -> Any:
        return deque, (list(self), self.maxlen)


def _plain_dtype(*arguments: Any) -> np.dtype:
    dtype = np.dtype(*arguments)
    if dtype.kind not in _NUMPY_KINDS:
        raise pickle.UnpicklingError(f"NumPy values of type {dtype} are not read")
    return dtype


# NumPy's own constructors can make arrays of arbitrary objects, so narrower ones stand in.
_READABLE: list[Any] = [
    *(deque, bytes, (np.ndarray, "the class of the arrays that are filled in")),
    *{type(np.dtype(code)) for code in np.typecodes["All"] if np.dtype(code).kind in _NUMPY_KINDS},
    (_plain_dtype, "numpy.dtype"),
    (lambda: None, "numpy.ndarray"),
    (lambda *_: np.empty(0), "numpy._core.multiarray._reconstruct"),
    (lambda dtype, data: np.frombuffer(data, dtype)[0], "numpy._core.multiarray.scalar"),
]


def _read(source: Path | io.BytesIO) -> Any:
    with torch.serialization.safe_globals(_READABLE):
        return torch.load(source, map_location="cpu", weights_only=True)


def as_bytes(value: Any) -> torch.Tensor:
    """Serialise what `on_host` returned, as a tensor that a safetensors file can hold."""
    torch.save(value, file := io.BytesIO())
    return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)


def from_bytes(tensor: torch.Tensor, source: Path) -> Any:
    """Invert `as_bytes`, without running anything. An error names `source`."""
    try:
        return _read(io.BytesIO(tensor.numpy().tobytes()))
    except pickle.UnpicklingError:
        raise UserError(f"{source} holds objects that only running code could rebuild") from None


def read_state(path: Path) -> dict[str, Any]:
    """Read a checkpoint's `state.pt`, without running anything in it."""
    try:
        return _read(path)
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} holds objects that only running code could rebuild; start from its weights "
            "with --init, and keep such objects out of every state_dict"
        ) from None


def on_host(value: Any, where: str) -> Any:
    """Copy `value` to the CPU, and refuse anything that `read_state` could not read back."""
    if type(value) in _SCALARS:
        return value
    if torch.is_tensor(value):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, dict):
        return {
            on_host(key, where): on_host(item, f"{where}[{key!r}]") for key, item in value.items()
        }
    if type(value) in (list, tuple):
        return type(value)(on_host(item, where) for item in value)
    if isinstance(value, deque):
        return _Deque(on_host(list(value), where), value.maxlen)
    is_numpy = type(value) is np.ndarray or isinstance(value, np.number | np.bool_)
    if is_numpy and value.dtype.kind in _NUMPY_KINDS:
        return value.copy()
    try:
        torch.save(value, file := io.BytesIO())
        return _read(io.BytesIO(file.getvalue()))
    except (pickle.PickleError, TypeError, AttributeError):
        raise UserError(
            f"the state of {where} holds a {type(value).__name__}, from which a run could not "
            "resume. Have state_dict return tensors, arrays, numbers, text, lists and dicts"
        ) from None

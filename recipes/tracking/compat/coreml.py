"""Reading the convolutions of a Core ML model, which is a protobuf and holds no code."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from torch import Tensor

from toolkit import UserError, require

_MAX_MIB = 256
# These are field numbers in Core ML's schema, each of a message within the one before.
_NEURAL_NETWORK, _LAYERS, _CONVOLUTION = 500, 1, 100
_WEIGHTS, _BIAS = 90, 91
_VALUE_TYPES = {1: "<f4", 2: "<f2"}


def is_model(path: Path) -> bool:
    return path.suffix.lower() == ".mlmodel"


def read_convolutions(path: Path) -> list[tuple[Tensor, Tensor]]:
    """Return each convolution's flat weights and its bias, which may be empty, in order."""
    require(path.stat().st_size <= _MAX_MIB << 20, f"{path} is over {_MAX_MIB} MiB")
    try:
        (network,) = _fields(path.read_bytes())[_NEURAL_NETWORK]
        layers = _fields(network)[_LAYERS]
        found = [_fields(one) for layer in layers for one in _fields(layer)[_CONVOLUTION]]
        return [(_values(one[_WEIGHTS]), _values(one[_BIAS])) for one in found]
    except (DecodeError, TypeError, ValueError):
        raise UserError(f"{path} is damaged, or is not a Core ML neural network") from None


def _fields(message: bytes) -> dict[int, list[Any]]:
    """Return a message's values by field number. This needs no schema."""
    fields = defaultdict(list)
    for field in UnknownFieldSet(Empty.FromString(message)):
        fields[field.field_number].append(field.data)
    return fields


def _values(messages: list[bytes]) -> Tensor:
    fields = _fields(b"".join(messages))
    parts = [np.frombuffer(b"".join(fields[key]), kind) for key, kind in _VALUE_TYPES.items()]
    return torch.from_numpy(np.concatenate(parts))

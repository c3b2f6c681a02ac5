"""Tensors that FSDP2 has sharded, saved and loaded through `torch.distributed.checkpoint`.

Its safetensors storage is used, because the default one unpickles its metadata. The imports are
local since they are slow, and most runs shard nothing.
"""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.errors import UserError, require

SHARDS = "shards"


def is_sharded(value: Any) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def has_shards(item: Any) -> bool:
    return isinstance(item, nn.Module) and any(map(is_sharded, item.parameters()))


def laid_out_like(tensor: Tensor, model: Any) -> Tensor:
    """Return this process's shard of `tensor` if `model` is sharded, or else all of it."""
    if is_sharded(tensor) or not is_sharded(model):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, model.device_mesh, model.placements, src_data_rank=None)


def write_shards(tensors: dict[str, Tensor], folder: Path) -> None:
    """Write this process's part of each tensor. Every process must call it."""
    import torch.distributed.checkpoint as dcp

    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    try:
        dcp.save(tensors, storage_writer=writer)
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise UserError(
            f"could not save {folder}: {cause}. Earlier checkpoints are intact"
        ) from None


def read_shards(checkpoint: Path, models: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    """Read the tensors with these keys, each sharded like its model, or else whole."""
    if not models:
        return {}
    import torch.distributed.checkpoint as dcp

    require((checkpoint / SHARDS).is_dir(), f"{checkpoint} lacks its {SHARDS} folder")
    reader = dcp.HuggingFaceStorageReader(str(checkpoint / SHARDS))
    saved: dict[str, Any] = reader.read_metadata().state_dict_metadata
    tensors = {}
    for key, model in models.items():
        shape, dtype = saved[key].size, saved[key].properties.dtype
        if model is not None and is_sharded(model) and model.shape == shape:
            tensors[key] = torch.empty_like(model, dtype=dtype, requires_grad=False)
        else:
            tensors[key] = torch.empty(shape, dtype=dtype)
    # Each process reads only what it needs, so none waits for another. torch warns of that.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        dcp.load(tensors, storage_reader=reader, no_dist=True)
    return tensors

"""The containers that LaMa's weights are passed around in, read without running anything."""

import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from recipes.inpainting.compat.checkpoints import MAIN_FILES
from toolkit import UserError, require
from toolkit.checkpoint import InertUnpickler, Weights, read_weights_file

MAX_UNPACKED_BYTES = 4 << 30
_DTYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
}


def read_checkpoint(path: Path) -> dict[str, Any]:
    """The content of a weights file, of a TorchScript archive, or of a zipped project folder."""
    if path.suffix.lower() == ".safetensors" or not zipfile.is_zipfile(path):
        return read_weights_file(path)
    try:
        with zipfile.ZipFile(path) as archive:
            require(
                sum(member.file_size for member in archive.infolist()) <= MAX_UNPACKED_BYTES,
                f"{path} unpacks to over the limit of {MAX_UNPACKED_BYTES >> 30} GiB",
            )
            names = archive.namelist()
            root = names[0].partition("/")[0] if names else ""
            if f"{root}/constants.pkl" in names:
                return _read_torchscript(archive, root)
            if f"{root}/data.pkl" not in names:  # torch.save writes a zip file too.
                return _read_zipped_folder(archive, path)
    except UserError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        raise UserError(f"{path} cannot be read as weights: {error}") from None
    return read_weights_file(path)


def _read_zipped_folder(archive: zipfile.ZipFile, path: Path) -> dict[str, Any]:
    names = archive.namelist()
    members = [name for main in MAIN_FILES for name in names if f"/{name}".endswith(f"/{main}")]
    require(members, f"{path} holds no checkpoint of LaMa or ZITS, such as {MAIN_FILES[0]}")
    with tempfile.TemporaryDirectory() as scratch:
        unpacked = archive.extract(members[0], scratch)
        try:
            return read_weights_file(unpacked)
        except UserError as error:
            raise UserError(str(error).replace(unpacked, f"{members[0]} in {path}")) from None


def _read_torchscript(archive: zipfile.ZipFile, root: str) -> Weights:
    """Its state dict, from `data.pkl` and `data/`. The program in `code/` is never opened."""
    return dict(_named_tensors(_ScriptUnpickler(archive, root).load(), "", set()))


class _ScriptModule:
    """Stands in for each of the archive's own classes, and only holds its attributes."""

    attributes: Any = None

    def __setstate__(self, attributes: Any) -> None:
        self.attributes = attributes


class _ScriptUnpickler(InertUnpickler):
    def __init__(self, archive: zipfile.ZipFile, root: str) -> None:
        super().__init__(archive.open(f"{root}/data.pkl"))
        self._archive, self._root = archive, root
        self._storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "__torch__":
            return _ScriptModule
        if module == "torch" and name.endswith("Storage"):
            return _DTYPES.get(name, torch.uint8)  # No weight has any other type.
        if name == "_rebuild_tensor_v2":
            return lambda flat, offset, size, stride, *_: flat.as_strided(size, stride, offset)
        return super().find_class(module, name)

    def persistent_load(self, saved: Any) -> Tensor:
        _, dtype, key, *_ = saved
        if key not in self._storages:
            data = bytearray(self._archive.read(f"{self._root}/data/{key}"))
            self._storages[key] = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0)
        return self._storages[key]


def _named_tensors(value: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name.removeprefix("."), value
    elif isinstance(value, _ScriptModule) and id(value) not in seen:
        seen.add(id(value))
        for key, child in value.attributes.items() if isinstance(value.attributes, dict) else ():
            yield from _named_tensors(child, f"{name}.{key}", seen)

"""Reading ZITS's and LaMa's checkpoints into this project's layouts, without running their code."""

import math
import re
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from recipes.inpainting.networks import shapes
from toolkit import UserError, require
from toolkit.checkpoint import (
    InertUnpickler,
    SavedModel,
    Weights,
    find_model,
    read_weights_file,
    with_prefix,
)

Moments = dict[str, dict[str, Any]]
"""Adam's state, by parameter name."""

# In a folder of the original projects, the first of these that exists is opened.
MAIN_FILES = (
    *("models/best.ckpt", "best.ckpt", "InpaintingModel_best_gen.pth"),
    *("InpaintingModel_best_gen_HR.pth", "InpaintingModel_gen.pth", "best.pth", "latest.pth"),
)
COMPANION_FILES = {
    "transformer": "best_transformer*.pth",
    "upsampler": "StructureUpsampling.pth",
    "detector": "best_lsm_hawp.pth",
}
_LAMA_KEY = "model.1.ffc.convl2l.weight"
# Each of these keys occurs in only one kind of network.
_SIGNATURES = {
    "middle.0.ffc1.ffc.convl2l.weight": "generator",
    _LAMA_KEY: "generator",
    "alpha1": "encoder",
    "conv1.0.weight": "discriminator",
    "model0.0.weight": "discriminator",
    "pos_emb": "transformer",
    "convs.1.weight": "upsampler",
    "backbone.hg.0.hg.0.0.0.conv1.weight": "detector",
}
_OPTIMIZERS = {"generator": "optimizer", "discriminator": "optimizer", "encoder": "str_opt"}
_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")
MAX_UNPACKED_BYTES = 4 << 30
_DTYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
}


def networks_in(content: Mapping[str, Any]) -> dict[str, Weights]:
    """Return the weights of each network in a checkpoint file, by its role."""
    found = {}
    for weights in _state_dicts(content):
        for key, role in _SIGNATURES.items():
            if key in weights:
                found[role] = _convert(weights)
    return found


def _state_dicts(content: Mapping[str, Any]) -> Iterator[Weights]:
    nested = ("generator", "str_encoder", "discriminator", "model", "state_dict")
    for candidate in (content, *map(content.get, nested)):
        if isinstance(candidate, Mapping):
            tensors = {
                str(key).removeprefix("module."): value
                for key, value in candidate.items()
                if isinstance(value, Tensor)
            }
            # TorchScript copies of LaMa wrap its generator under various names.
            wrapped = [key.removesuffix(_LAMA_KEY) for key in tensors if key.endswith(_LAMA_KEY)]
            for prefix in ("", "generator.", "discriminator.", min(wrapped, key=len, default="")):
                yield with_prefix(tensors, prefix)


def _convert(weights: Weights) -> Weights:
    if _LAMA_KEY in weights:
        return _from_lama_generator(weights)
    if "model0.0.weight" in weights:
        return {_from_lama_discriminator(key): tensor for key, tensor in weights.items()}
    # TSR stores a causal mask that it never applies.
    return {key: tensor for key, tensor in weights.items() if not key.endswith(".attn.mask")}


def _from_lama_generator(weights: Weights) -> Weights:
    blocks = sum(key.endswith(".conv1.ffc.convl2l.weight") for key in weights)
    prefixes = {f"model.{blocks + 16}.": "convt4."}
    for n in (1, 2, 3, 4):
        prefixes |= {f"model.{n}.ffc.convl2l.": f"conv{n}.", f"model.{n}.bn_l.": f"bn{n}."}
    for n in range(blocks):
        prefixes |= {f"model.{n + 5}.conv{unit}.": f"middle.{n}.ffc{unit}." for unit in (1, 2)}
    for n in (1, 2, 3):
        index = blocks + 3 * n + 3
        prefixes |= {f"model.{index}.": f"convt{n}.", f"model.{index + 1}.": f"bnt{n}."}

    renamed = {}
    for key, tensor in weights.items():
        old = next((old for old in prefixes if key.startswith(old)), "")
        renamed[prefixes.get(old, "") + key.removeprefix(old)] = tensor
    # LaMa makes the local and global halves with two layers, which side by side are one.
    for old, new in (("model.4.ffc.convl2g.", "conv4."), ("model.4.bn_g.", "bn4.")):
        for name, half in with_prefix(renamed, old).items():
            if new + name in renamed:
                del renamed[old + name]
                if half.ndim:
                    renamed[new + name] = torch.cat([renamed[new + name], half])
    return renamed


def _from_lama_discriminator(key: str) -> str:
    match = re.fullmatch(r"model(\d)\.([01])\.(.+)", key)
    if not match:
        return key
    layer, name = int(match[1]) + 1, match[3]
    kind = "bn" if match[2] == "1" else "conv"
    return f"conv1.0.{name}" if layer == 1 else f"{kind}{layer}.{name}"


def moments_in(content: Mapping[str, Any], networks: Mapping[str, Weights]) -> dict[str, Moments]:
    """Return Adam's state from a ZITS file, which lists parameters in its state dict's order."""
    found = {}
    for role, weights in networks.items():
        saved = content.get(_OPTIMIZERS.get(role, ""))
        if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
            continue
        ids = [number for group in saved["param_groups"] for number in group["params"]]
        names = [key for key in weights if not key.endswith(_BUFFERS)]
        if len(names) == len(ids):
            pairs = zip(names, ids, strict=True)
            found[role] = {name: saved["state"][n] for name, n in pairs if n in saved["state"]}
    return found


def step_in(content: Mapping[str, Any]) -> int:
    counters = (content.get(key) for key in ("iteration", "iterations"))
    return next((count for count in counters if isinstance(count, int)), 0)


def read_step(path: Path) -> int:
    """Return the step that a checkpoint had reached, whichever program wrote it."""
    found = find_model(path)
    if isinstance(found, SavedModel):
        return found.manifest["step"]
    return step_in(read_weights_file(found))


def _count(weights: Weights, prefix: str) -> int:
    return len({key.split(".")[1] for key in weights if key.startswith(prefix)})


def infer_shape(role: str, weights: Weights) -> Any:
    """Infer an original network's architecture, which its file does not state."""
    if role == "generator":
        width, blocks = len(weights["conv1.weight"]), _count(weights, "middle.")
        layout = "zits" if "conv1.bias" in weights else "lama"
        return shapes.GeneratorShape(width, blocks, layout)  # type: ignore[arg-type]
    if role == "encoder":
        distances = len(weights.get("rel_pos_emb.weight", ()))
        return shapes.EncoderShape(_count(weights, "middle."), distances, "alpha5" in weights)
    if role == "discriminator":
        return shapes.DiscriminatorShape(len(weights["conv1.0.weight"]))
    if role == "transformer":
        _, tokens, width = weights["pos_emb"].shape
        heads = len(weights["blocks.0.row_rel_pos_bias.weight"])
        size, layers = 8 * math.isqrt(tokens), _count(weights, "blocks.")
        return shapes.TransformerShape(size, width, layers, heads)
    return shapes.UpsamplerShape(len(weights["convs.1.weight"]))


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Read a weights file, a TorchScript archive, or a zipped project folder."""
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
                # A TorchScript archive's tensors are read. Its program, in `code/`, is not.
                return dict(_named_tensors(_ScriptUnpickler(archive, root).load(), "", set()))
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


class _ScriptModule:
    """A stand-in for each of an archive's own classes, which only holds their attributes."""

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

"""The published layouts of ZITS's and LaMa's checkpoints, as this project's networks want them."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from recipes.inpainting.networks import shapes
from toolkit.checkpoint import SavedModel, Weights, find_model, read_weights_file, with_prefix

Moments = dict[str, dict[str, Any]]
"""Adam's state, by parameter name."""

# What to open when given one of the original projects' folders, in order of preference.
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
# A key that only this network has.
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


def networks_in(content: Mapping[str, Any]) -> dict[str, Weights]:
    """Each network in a checkpoint file, by its role."""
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
    return (
        f"conv1.0.{name}" if layer == 1 else f"{'bn' if match[2] == '1' else 'conv'}{layer}.{name}"
    )


def moments_in(content: Mapping[str, Any], networks: Mapping[str, Weights]) -> dict[str, Moments]:
    """The optimiser states in ZITS's files, which list parameters in their state dict's order."""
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
    """The step that a checkpoint had reached, whether the original program wrote it or not."""
    found = find_model(path)
    return (
        found.manifest["step"]
        if isinstance(found, SavedModel)
        else step_in(read_weights_file(found))
    )


def _count(weights: Weights, prefix: str) -> int:
    return len({key.split(".")[1] for key in weights if key.startswith(prefix)})


def infer_shape(role: str, weights: Weights) -> Any:
    """The architecture of an original network, which its file does not state."""
    if role == "generator":
        width, blocks = len(weights["conv1.weight"]), _count(weights, "middle.")
        layout = "zits" if "conv1.bias" in weights else "lama"
        return shapes.GeneratorShape(width, blocks, layout, blend=False)  # type: ignore[arg-type]
    if role == "encoder":
        distances = len(weights.get("rel_pos_emb.weight", ()))
        return shapes.EncoderShape(_count(weights, "middle."), distances, "alpha5" in weights)
    if role == "discriminator":
        return shapes.DiscriminatorShape(len(weights["conv1.0.weight"]))
    if role == "transformer":
        _, tokens, width = weights["pos_emb"].shape
        heads = len(weights["blocks.0.row_rel_pos_bias.weight"])
        return shapes.TransformerShape(
            8 * math.isqrt(tokens), width, _count(weights, "blocks."), heads
        )
    return shapes.UpsamplerShape(len(weights["convs.1.weight"]))

"""Weights that a user brings, ours or the original projects', and the networks that they imply."""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from recipes.inpainting import foreign
from recipes.inpainting.config import FtrConfig, PhotoConfig, SsuConfig, TsrConfig
from recipes.inpainting.foreign import Moments
from recipes.inpainting.networks import shapes
from recipes.inpainting.networks.wireframe import WireframeDetector
from toolkit import UserError, require
from toolkit.checkpoint import (
    STATE_FILE,
    SavedModel,
    Weights,
    find_model,
    load_optimizer,
    load_weights,
    read_weights_file,
)

ROLES = ("generator", "encoder", "discriminator", "transformer", "upsampler", "detector")
SHAPED_ROLES = ROLES[:-1]
_KINDS: dict[str, type[PhotoConfig]] = {"ftr": FtrConfig, "tsr": TsrConfig, "ssu": SsuConfig}
_PAPERS_NAMES = {"transformer": "TSR", "upsampler": "SSU", "detector": "LSM-HAWP"}
# What to open when given one of the original projects' folders, in order of preference.
_MAIN_FILES = (
    *("models/best.ckpt", "best.ckpt", "InpaintingModel_best_gen.pth"),
    *("InpaintingModel_best_gen_HR.pth", "InpaintingModel_gen.pth", "best.pth", "latest.pth"),
)
_COMPANION_FILES = {
    "transformer": "best_transformer*.pth",
    "upsampler": "StructureUpsampling.pth",
    "detector": "best_lsm_hawp.pth",
}


@dataclass
class Pretrained:
    """One network's weights."""

    role: str
    source: Path
    weights: Weights
    config: PhotoConfig | None = None
    """The config that it was trained with, if by this project."""
    step: int = 0
    moments: Moments = field(default_factory=dict)

    def shape(self) -> Any:
        if self.config:
            return getattr(self.config, self.role)
        try:
            return _infer_shape(self.role, self.weights)
        except (KeyError, IndexError, ValueError) as error:
            raise UserError(f"{self.source} is not a whole {self.role}: it lacks {error}") from None

    def load_into(self, module: nn.Module) -> None:
        load_weights(module, self.weights, self.source)

    def carry_moments(self, optimizer: torch.optim.Optimizer) -> None:
        """Continue this network's Adam state, in an optimiser over `role.NAME` parameters."""
        state = optimizer.state_dict()
        for group in state["param_groups"]:
            for name, number in zip(group["param_names"], group["params"], strict=True):
                role, _, key = name.partition(".")
                saved = self.moments.get(key) if role == self.role else None
                if saved and saved["exp_avg"].shape == self.weights[key].shape:
                    state["state"][number] = {**saved, "step": torch.tensor(float(saved["step"]))}
        load_optimizer(optimizer, state)


def _count(weights: Weights, prefix: str) -> int:
    return len({key.split(".")[1] for key in weights if key.startswith(prefix)})


def _infer_shape(role: str, weights: Weights) -> Any:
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


def open_pretrained(model: str | Path | SavedModel, *, for_training: bool) -> dict[str, Pretrained]:
    """Every network in a run, checkpoint, exported folder, Hub model or original file, by role.

    For use, averaged weights stand in for the trained ones, and training state is not read.
    """
    found = model if isinstance(model, SavedModel) else find_model(model)
    if isinstance(found, SavedModel):
        return _from_ours(found, for_training)
    if found.is_dir():
        main = next((found / name for name in _MAIN_FILES if (found / name).is_file()), None)
        if main is None:
            raise UserError(f"{found} holds no checkpoint, of Steadyloop, ZITS or LaMa")
        found = main
    networks = _from_foreign(found)
    require(networks, f"{found} holds no network of ZITS or LaMa")
    beside = found.with_name(found.name.replace("_gen", "_dis"))
    if for_training and "generator" in networks and beside != found and beside.is_file():
        networks = _from_foreign(beside) | networks
    return networks


def _from_foreign(path: Path) -> dict[str, Pretrained]:
    content = read_weights_file(path)
    networks = foreign.networks_in(content)
    moments = foreign.moments_in(content, networks)
    counters = (content.get(key) for key in ("iteration", "iterations"))
    step = next((count for count in counters if isinstance(count, int)), 0)
    return {
        role: Pretrained(role, path, weights, step=step, moments=moments.get(role, {}))
        for role, weights in networks.items()
    }


def _from_ours(saved: SavedModel, for_training: bool) -> dict[str, Pretrained]:
    require(saved.recipe in _KINDS, f"{saved.folder} is a {saved.recipe} model, not an inpainter")
    config = saved.config(_KINDS[saved.recipe])
    networks = {}
    for role in filter(saved.__contains__, ROLES):
        name = f"{role}_average" if f"{role}_average" in saved and not for_training else role
        networks[role] = Pretrained(
            role, saved.folder, saved.weights(name), config, saved.manifest["step"]
        )
    if for_training and saved.recipe == "ftr" and STATE_FILE in saved.manifest["files"]:
        for state in torch.load(saved.folder / STATE_FILE, "cpu", weights_only=True).values():
            for group in state.get("param_groups", ()):
                for name, number in zip(group["param_names"], group["params"], strict=True):
                    role, _, key = name.partition(".")
                    networks[role].moments[key] = state["state"].get(number, {})
    return networks


def open_role(model: str | Path, role: str, *, for_training: bool = False) -> Pretrained:
    networks = open_pretrained(model, for_training=for_training)
    holds = ", ".join(_PAPERS_NAMES.get(one, one) for one in networks)
    require(
        role in networks, f"{model} holds no {_PAPERS_NAMES.get(role, role)} weights, but: {holds}"
    )
    return networks[role]


def find_companions(generator: Pretrained, roles: Iterable[str]) -> dict[str, Pretrained]:
    """ZITS publishes TSR, SSU and the detector as files beside a generator or its folder."""
    folders = () if generator.config else generator.source.absolute().parents[:2]
    found = {}
    for role in roles:
        paths = [path for folder in folders for path in sorted(folder.glob(_COMPANION_FILES[role]))]
        if paths:
            found[role] = open_role(paths[0], role)
    return found


def with_shapes(config: Any, networks: Iterable[Pretrained]) -> Any:
    """The config with the architecture of these weights."""
    fitted = {one.role: one.shape() for one in networks if one.role in SHAPED_ROLES}
    return dataclasses.replace(config, **fitted)


def open_detector(source: str | None) -> WireframeDetector | None:
    if source is None:
        return None
    detector = WireframeDetector()
    open_role(source, "detector").load_into(detector)
    return detector.requires_grad_(False).eval()

"""Finding and loading pretrained weights, from Steadyloop or from the original projects."""

import dataclasses
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from recipes.inpainting.compat import checkpoints
from recipes.inpainting.compat.checkpoints import read_checkpoint
from recipes.inpainting.config import FtrConfig, PhotoConfig, SsuConfig, StructureMaps, TsrConfig
from recipes.inpainting.model import InpaintingModel
from recipes.inpainting.networks.wireframe import WireframeDetector
from toolkit import EMA, UserError, load_config, require, unwrapped
from toolkit.checkpoint import (
    STATE_FILE,
    SavedModel,
    Weights,
    find_model,
    load_optimizer,
    load_weights,
)

ROLES = ("generator", "encoder", "discriminator", "transformer", "upsampler", "detector")
SHAPED_ROLES = ROLES[:-1]
_KINDS: dict[str, type[PhotoConfig]] = {"ftr": FtrConfig, "tsr": TsrConfig, "ssu": SsuConfig}
_PAPERS_NAMES = {"transformer": "TSR", "upsampler": "SSU", "detector": "LSM-HAWP"}


@dataclass
class Pretrained:
    """One network's weights."""

    role: str
    source: Path
    weights: Weights
    config: PhotoConfig | None = None
    """The config that it was trained with, if by this project."""
    step: int = 0
    moments: checkpoints.Moments = field(default_factory=dict)

    def shape(self) -> Any:
        if self.config:
            return getattr(self.config, self.role)
        try:
            return checkpoints.infer_shape(self.role, self.weights)
        except (KeyError, IndexError, ValueError) as error:
            raise UserError(f"{self.source} is not a whole {self.role}: it lacks {error}") from None


PretrainedNetworks = dict[str, Pretrained]
"""Pretrained networks, by role."""


def load_pretrained(
    pretrained: PretrainedNetworks,
    networks: Mapping[str, nn.Module | None],
    *optimizers: Optimizer | None,
) -> None:
    """Load the weights of each role that is in both, and any Adam state that came with them.

    The optimisers must be prepared, as fused Adam needs its state on the parameters' device.
    """
    for role, network in networks.items():
        if network is not None and role in pretrained:
            load_weights(unwrapped(network), pretrained[role].weights, pretrained[role].source)
    if any(network.moments for network in pretrained.values()):
        for optimizer in filter(None, optimizers):
            _load_adam_state(optimizer, pretrained)


def _load_adam_state(optimizer: Optimizer, pretrained: PretrainedNetworks) -> None:
    state = optimizer.state_dict()
    for role, key, index in _named_indices(state):
        saved = pretrained[role].moments.get(key) if role in pretrained else None
        if saved and saved["exp_avg"].shape == pretrained[role].weights[key].shape:
            state["state"][index] = {**saved, "step": torch.tensor(float(saved["step"]))}
    load_optimizer(optimizer, state)


def _named_indices(state: Mapping[str, Any]) -> Iterator[tuple[str, str, int]]:
    """Yield each parameter's role, key and index. An optimiser names them `role.KEY`."""
    for group in state.get("param_groups", ()):
        for name, index in zip(group["param_names"], group["params"], strict=True):
            role, _, key = name.partition(".")
            yield role, key, index


def ema_networks(ema: EMA | None) -> dict[str, nn.Module]:
    """Return the EMA's networks, under the names that checkpoints have for them."""
    children = ema.module.named_children() if ema else ()
    return {f"{role}_average": network for role, network in children}


def open_pretrained(model: str | Path | SavedModel, *, for_training: bool) -> PretrainedNetworks:
    """Read every network in a run, checkpoint, exported folder, Hub model or original file.

    Unless `for_training`, the EMA stands in for the trained weights, and no Adam state is read.
    """
    found = model if isinstance(model, SavedModel) else find_model(model)
    if isinstance(found, SavedModel):
        return _from_steadyloop(found, for_training)
    if found.is_dir():
        main = next(filter(Path.is_file, map(found.joinpath, checkpoints.MAIN_FILES)), None)
        if main is None:
            raise UserError(f"{found} holds no checkpoint, of Steadyloop, ZITS or LaMa")
        found = main
    networks = _from_original(found)
    require(networks, f"{found} holds no network of ZITS or LaMa")
    beside = found.with_name(found.name.replace("_gen", "_dis"))
    if for_training and "generator" in networks and beside != found and beside.is_file():
        networks = _from_original(beside) | networks
    return networks


def is_original_checkpoint(path: Path) -> bool:
    """Tell whether `path` holds a ZITS or LaMa generator. Raise `UserError` if it is unreadable."""
    return "generator" in open_pretrained(path, for_training=False)


def _from_original(path: Path) -> PretrainedNetworks:
    content = read_checkpoint(path)
    networks = checkpoints.networks_in(content)
    moments = checkpoints.moments_in(content, networks)
    step = checkpoints.step_in(content)
    return {
        role: Pretrained(role, path, weights, step=step, moments=moments.get(role, {}))
        for role, weights in networks.items()
    }


def _from_steadyloop(saved: SavedModel, for_training: bool) -> PretrainedNetworks:
    require(saved.recipe in _KINDS, f"{saved.folder} is a {saved.recipe} model, not an inpainter")
    config = saved.config(_KINDS[saved.recipe])
    networks = {}
    for role in filter(saved.__contains__, ROLES):
        name = f"{role}_average" if f"{role}_average" in saved and not for_training else role
        weights, step = saved.weights(name), saved.manifest["step"]
        networks[role] = Pretrained(role, saved.folder, weights, config, step)
    if for_training and saved.recipe == "ftr" and STATE_FILE in saved.manifest["files"]:
        for state in torch.load(saved.folder / STATE_FILE, "cpu", weights_only=True).values():
            for role, key, index in _named_indices(state):
                networks[role].moments[key] = state["state"].get(index, {})
    return networks


def open_network(model: str | Path, role: str, *, for_training: bool = False) -> Pretrained:
    networks = open_pretrained(model, for_training=for_training)
    wanted, *held = (_PAPERS_NAMES.get(name, name) for name in (role, *networks))
    require(role in networks, f"{model} holds no {wanted} weights, but: {', '.join(held)}")
    return networks[role]


def _find_companions(generator: Pretrained, roles: Iterable[str]) -> PretrainedNetworks:
    """Find the TSR, SSU and detector files that ZITS publishes beside a generator or its folder."""
    folders = () if generator.config else generator.source.absolute().parents[:2]
    found = {}
    for role in roles:
        pattern = checkpoints.COMPANION_FILES[role]
        if paths := [path for folder in folders for path in sorted(folder.glob(pattern))]:
            found[role] = open_network(paths[0], role)
    return found


def with_shapes(config: Any, architectures: Mapping[str, Any]) -> Any:
    """Return the config with these saved architectures. A file's `factory` is never taken over."""
    fitted = dataclasses.replace(config, **architectures)
    if "generator" in architectures:
        named, saved = config.generator.factory, architectures["generator"].factory
        require(
            named or not saved,
            f"these weights are for the generator {saved}, and code is imported only when you name "
            f"it. If you trust it, add --generator.factory {shlex.quote(str(saved))} "
            "(to Inpainter.load, generator_factory=)",
        )
        fitted.generator = dataclasses.replace(fitted.generator, factory=named)
    return fitted


def fit_to_weights(config: Any, pretrained: PretrainedNetworks) -> Any:
    """Return the config with the architecture of these weights."""
    roles = (role for role in SHAPED_ROLES if role in pretrained)
    return with_shapes(config, {role: pretrained[role].shape() for role in roles})


def open_detector(source: str | None) -> WireframeDetector | None:
    if source is None:
        return None
    detector = WireframeDetector()
    load_weights(detector, open_network(source, "detector").weights, source)
    return detector.requires_grad_(False).eval()


def structure_as_trained(config: PhotoConfig, trained: PhotoConfig) -> StructureMaps:
    """Return the edge and line settings that a model trained with, unless the user chose others."""
    chosen, default = vars(config.structure), vars(StructureMaps())
    unset = (key for key in ("sigma", "sigma_512", "detector") if chosen[key] == default[key])
    inherited = {key: vars(trained.structure)[key] for key in unset}
    return dataclasses.replace(config.structure, **inherited)


def complete_zits(
    config: FtrConfig, pretrained: PretrainedNetworks
) -> tuple[FtrConfig, PretrainedNetworks]:
    """Add a trained ZITS generator's companion networks and its structure settings."""
    missing = (role for role in ("transformer", "upsampler", "detector") if role not in pretrained)
    pretrained = pretrained | _find_companions(pretrained["generator"], missing)
    trained = pretrained["generator"].config or load_config(FtrConfig, "zits")
    structure = structure_as_trained(config, trained)
    if "detector" in pretrained:
        structure = dataclasses.replace(structure, detector=str(pretrained["detector"].source))
    return dataclasses.replace(config, structure=structure), pretrained


def load_model(
    source: str | Path | SavedModel,
    companions: Mapping[str, str | Path | None] = {},
    generator_factory: str | None = None,
    needs_restorer: bool = True,
) -> tuple[InpaintingModel, Pretrained]:
    """Load a frozen model, and return it with the record of its generator's weights.

    `companions` are files for a published ZITS generator's other roles. Without `needs_restorer`,
    such a generator may come without TSR and SSU.
    """
    pretrained = open_pretrained(source, for_training=False)
    name = source.folder if isinstance(source, SavedModel) else source
    require("generator" in pretrained, f"{name} holds no generator, but: {', '.join(pretrained)}")
    config: Any = pretrained["generator"].config or load_config(FtrConfig, "zits")
    shape = dataclasses.replace(config.generator, factory=generator_factory)
    config = dataclasses.replace(config, lama="encoder" not in pretrained, generator=shape)
    if not config.lama:
        pretrained |= {role: open_network(path, role) for role, path in companions.items() if path}
        config, pretrained = complete_zits(config, pretrained)
        for role, flag in (("transformer", "tsr"), ("upsampler", "ssu")) if needs_restorer else ():
            advice = f"name its {flag.upper()} weights with --{flag}"
            require(role in pretrained, f"{name} is a ZITS generator: {advice}")
    model = InpaintingModel.build(fit_to_weights(config, pretrained))
    load_pretrained(pretrained, model.networks())
    model.generator.requires_grad_(False).eval()
    return model, pretrained["generator"]

"""What a run starts from: pretrained weights, and the earlier stages that supply the rest."""

import dataclasses
from typing import Any, TypeVar

import torch

from recipes.inpainting.config import FtrConfig, PhotoConfig, SsuConfig, TsrConfig
from recipes.inpainting.loading import (
    SHAPED_ROLES,
    PretrainedNetworks,
    complete_zits,
    fit_to_weights,
    load_pretrained,
    open_network,
    open_pretrained,
    structure_as_trained,
    with_shapes,
)
from recipes.inpainting.losses import GeneratorLoss
from recipes.inpainting.metrics import LearnedScores
from recipes.inpainting.model import InpaintingModel
from recipes.inpainting.networks.discriminator import Discriminator
from toolkit import Start, find_start, logger, require, stage_config

Config = TypeVar("Config", bound=PhotoConfig)
_STAGE_ROLES = {"lama": "generator", "tsr": "transformer", "ssu": "upsampler"}
_COST_PER_PIXEL = {"lama": 1, "tsr": 0.7, "ssu": 0.5, "zits": 2.3}


def _as_trained(start: Start[Config], has_initial_weights: bool) -> Config:
    """Take a resumed run's architecture from its saved config, as its `init` file may be gone."""
    config, saved = start.config, start.saved and start.saved.config
    if not (saved and has_initial_weights):
        return config
    shapes = {role: getattr(saved, role) for role in SHAPED_ROLES if hasattr(saved, role)}
    structure = structure_as_trained(config, saved)
    return dataclasses.replace(with_shapes(config, shapes), structure=structure)


def open_init(config: Config, role: str) -> tuple[Config, PretrainedNetworks]:
    """Open the `init` weights of a recipe with one network, and fit the config to them."""
    start = find_start(config)
    if not (start.is_fresh and config.init):
        return _as_trained(start, bool(config.init)), {}
    pretrained = {role: open_network(config.init, role)}
    return fit_to_weights(config, pretrained), pretrained


def initial_weights(config: FtrConfig) -> tuple[FtrConfig, PretrainedNetworks]:
    """Open all the weights that a fresh run starts from, and fit the config to them."""
    stages = {} if config.lama else vars(config.stages)
    stage_weights = {name: stage.weights for name, stage in stages.items()}
    if not (start := find_start(config)).is_fresh:
        return _as_trained(start, bool(config.init) or any(stage_weights.values())), {}
    has_generator = config.init or stage_weights.get("lama")
    needs_generator = config.preset in ("finetune", "sharp")
    require(
        has_generator or not needs_generator, f"the {config.preset} preset needs --init WEIGHTS"
    )
    require(
        not (config.init and stage_weights.get("lama")),
        "--init and --stages.lama.weights both name a generator; give one",
    )
    pretrained = _open_generator(config) if has_generator else {}
    if config.mode == "test" and pretrained:
        config = dataclasses.replace(config, lama="encoder" not in pretrained)
    require(
        not (config.lama and "encoder" in pretrained),
        f"{config.init} is a ZITS model, and this run trains LaMa alone; add --lama false",
    )
    if config.lama:
        return fit_to_weights(config, pretrained), pretrained

    for name in ("tsr", "ssu"):
        if source := stage_weights.get(name):
            pretrained[_STAGE_ROLES[name]] = open_network(source, _STAGE_ROLES[name])
    if config.structure.detector:
        pretrained["detector"] = open_network(config.structure.detector, "detector")
    if "encoder" in pretrained:
        config, pretrained = complete_zits(config, pretrained)
    return fit_to_weights(config, pretrained), pretrained


def _open_generator(config: FtrConfig) -> PretrainedNetworks:
    source = config.init or config.stages.lama.weights or ""
    pretrained = open_pretrained(source, for_training=config.mode == "train")
    require("generator" in pretrained, f"{source} holds no generator, but: {', '.join(pretrained)}")
    if not config.init and (beside := config.stages.lama.discriminator):
        pretrained["discriminator"] = open_network(beside, "discriminator", for_training=True)
    if config.init and not config.init_step:  # A new run starts with a fresh Adam.
        for network in pretrained.values():
            network.moments.clear()
    return pretrained


def plan_stages(config: FtrConfig, pretrained: PretrainedNetworks) -> list[PhotoConfig]:
    """Return the config of each earlier stage of ZITS that has no weights, and list the others."""
    if config.lama:
        return []
    missing = []
    for name, role in _STAGE_ROLES.items():
        if role in pretrained:
            logger.info(f"stage {name} is pretrained: {pretrained[role].source}")
        else:
            missing.append(name)
    flags = " and ".join(f"--stages.{name}.weights" for name in missing)
    is_untestable = config.mode == "test" and pretrained and missing
    require(not is_untestable, f"testing these ZITS weights also needs {flags}")
    if missing and config.mode == "train" and find_start(config).is_fresh:
        _check_last_stage(config, pretrained)
    return [_stage_config(config, name) for name in missing]


def relative_cost(config: Any, photos: int) -> float:
    """Estimate the work of a stage from the pixels that it trains on, out of this many photos."""
    samples = (config.pending_epochs or 0) * photos or config.steps * config.batch_size
    if config.recipe == "ftr":
        name, side = "lama" if config.lama else "zits", min(config.crop or config.size, config.size)
    elif config.recipe == "tsr":
        name, side = "tsr", config.transformer.size
    else:
        name, side = "ssu", config.size
    return _COST_PER_PIXEL[name] * samples * side**2


def _check_last_stage(config: FtrConfig, pretrained: PretrainedNetworks) -> None:
    """Build its networks once, so that a mistake shows before the earlier stages have trained."""
    networks = InpaintingModel.build(config).networks()
    load_pretrained(pretrained, networks | {"discriminator": Discriminator(config.discriminator)})
    GeneratorLoss(config)
    LearnedScores(config.scores, torch.device("cpu"))


def _stage_config(config: FtrConfig, name: str) -> PhotoConfig:
    kinds: dict[str, tuple[type[PhotoConfig], dict[str, Any]]] = {
        "lama": (FtrConfig, {"lama": True, "max_size": 0, "scores": []}),
        "tsr": (TsrConfig, {}),
        "ssu": (SsuConfig, {"size": config.transformer.size}),
    }
    kind, own = kinds[name]
    values = {"init": None, **own, **getattr(config.stages, name).overrides()}
    return stage_config(config, name, kind, **values)


def trained_weights(stage: PhotoConfig) -> PretrainedNetworks:
    """Return the weights that a finished stage hands on, from its best checkpoint."""
    name, networks = stage.folder.name, open_pretrained(stage.folder, for_training=True)
    return networks if name == "lama" else {_STAGE_ROLES[name]: networks[_STAGE_ROLES[name]]}

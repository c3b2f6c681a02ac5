"""What a run starts from: pretrained weights, and the earlier stages that supply the rest."""

import dataclasses
from typing import Any, TypeVar

from recipes.inpainting.config import FtrConfig, PhotoConfig, SsuConfig, Stage, TsrConfig
from recipes.inpainting.loading import (
    SHAPED_ROLES,
    PretrainedNetworks,
    complete_zits,
    fit_to_weights,
    open_network,
    open_pretrained,
    structure_as_trained,
    with_shapes,
)
from toolkit import as_stage, require
from toolkit.checkpoint import checkpoints_in_run, find_checkpoints, recipe_of, saved_settings

Config = TypeVar("Config", bound=PhotoConfig)
_STAGE_ROLES = {"lama": "generator", "tsr": "transformer", "ssu": "upsampler"}


def _resumed_config(config: Config, has_initial_weights: bool) -> Config | None:
    """The config to go on with, if the run has a checkpoint.

    An architecture that came from initial weights is read from the saved config, since their file
    may be gone.
    """
    if config.resume:
        folder = find_checkpoints(config.resume)[-1]
    elif checkpoints_in_run(config.folder) and recipe_of(config.folder) == config.recipe:
        folder = config.folder
    else:
        return None
    if not has_initial_weights:
        return config
    saved: Any = saved_settings(type(config), folder)
    shapes = {role: getattr(saved, role) for role in SHAPED_ROLES if hasattr(saved, role)}
    return dataclasses.replace(
        with_shapes(config, shapes), structure=structure_as_trained(config, saved)
    )


def open_init(config: Config, role: str) -> tuple[Config, PretrainedNetworks]:
    """For a recipe of one network: the `init` weights, and the config with their architecture."""
    trained = _resumed_config(config, bool(config.init))
    if trained or not config.init:
        return trained or config, {}
    pretrained = {role: open_network(config.init, role)}
    return fit_to_weights(config, pretrained), pretrained


def open_initial_weights(config: FtrConfig) -> tuple[FtrConfig, PretrainedNetworks]:
    """All the weights that a fresh run starts from, and the config with their architecture."""
    stages = {} if config.lama else vars(config.stages)
    stage_weights = {name: stage.weights for name, stage in stages.items()}
    if trained := _resumed_config(config, bool(config.init) or any(stage_weights.values())):
        return trained, {}
    has_generator = config.init or stage_weights.get("lama")
    require(
        has_generator or config.preset != "finetune", "the finetune preset needs --init WEIGHTS"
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
    if config.init and not config.init_step:  # A new run, not a continuation.
        for network in pretrained.values():
            network.moments.clear()
    return pretrained


def plan_stages(config: FtrConfig, pretrained: PretrainedNetworks) -> dict[str, PhotoConfig]:
    """The config of each stage that must be trained first, checked as far as it can be now."""
    if config.lama or _resumed_config(config, has_initial_weights=False):
        return {}
    names = [name for name, role in _STAGE_ROLES.items() if role not in pretrained]
    if config.mode == "test":
        flags = " and ".join(f"--stages.{name}.weights" for name in names)
        require(not (pretrained and names), f"testing these ZITS weights also needs {flags}")
        return {}
    return {name: as_stage(_stage_config(config, name), name, config) for name in names}


def _stage_config(config: FtrConfig, name: str) -> PhotoConfig:
    kind: Any = {"lama": FtrConfig, "tsr": TsrConfig, "ssu": SsuConfig}[name]
    stage: Stage = getattr(config.stages, name)
    inherited = {field.name for field in dataclasses.fields(kind)} - {"stages", "scores"}
    values = {key: value for key, value in vars(config).items() if key in inherited}
    values |= {"init": None, "schedule_steps": None}
    if name == "lama":
        values |= {"lama": True, "max_size": 0}
    if name == "ssu":
        values["size"] = config.transformer.size
    return kind(**values | stage.overrides())


def describe_plan(
    config: FtrConfig, pretrained: PretrainedNetworks, planned: dict[str, PhotoConfig]
) -> str:
    lines = ["stages:"]
    for name, role in _STAGE_ROLES.items():
        if stage := planned.get(name):
            epochs = getattr(stage, "epochs", 0)
            length = f"{stage.steps:,} steps" if stage.steps else f"{epochs} epochs"
            lines.append(f"  {name:<5}{length} of {stage.batch_size}, in {stage.folder}")
        else:
            lines.append(f"  {name:<5}pretrained: {pretrained[role].source}")
    lines.append(f"  ftr  {config.steps:,} steps of {config.batch_size}, in {config.folder}")
    return "\n".join(lines)


def trained_weights(name: str, stage: PhotoConfig) -> PretrainedNetworks:
    """What a finished stage hands on: its best checkpoint."""
    networks = open_pretrained(stage.folder, for_training=True)
    return networks if name == "lama" else {_STAGE_ROLES[name]: networks[_STAGE_ROLES[name]]}

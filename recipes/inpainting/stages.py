"""What a run starts from: the weights that were given, and the stages that must supply the rest."""

import dataclasses
import os
from typing import Any, TypeVar

from recipes.inpainting.config import FtrConfig, PhotoConfig, Sketches, SsuConfig, Stage, TsrConfig
from recipes.inpainting.pretrained import (
    SHAPED_ROLES,
    Pretrained,
    find_companions,
    open_pretrained,
    open_role,
    with_shapes,
)
from toolkit import as_stage, load_config, require
from toolkit.checkpoint import checkpoints_in_run, find_checkpoints, recipe_of
from toolkit.config import saved_config

Config = TypeVar("Config", bound=PhotoConfig)
Given = dict[str, Pretrained]
_STAGE_ROLES = {"lama": "generator", "tsr": "transformer", "ssu": "upsampler"}


def _as_trained(config: Config, brings_weights: bool) -> Config | None:
    """The config of a run that has a checkpoint. Its first weights need not exist any more."""
    if config.resume:
        folder = find_checkpoints(config.resume)[-1]
    elif checkpoints_in_run(config.folder) and recipe_of(config.folder) == config.recipe:
        folder = config.folder
    else:
        return None
    if not brings_weights:
        return config
    saved: Any = saved_config(type(config), folder)
    shapes = {role: getattr(saved, role) for role in SHAPED_ROLES if hasattr(saved, role)}
    return dataclasses.replace(config, sketches=_sketches_like(config, saved), **shapes)


def _sketches_like(config: PhotoConfig, trained: PhotoConfig) -> Sketches:
    """A model wants the edges and lines that it was trained with, unless the user chose others."""
    own, default = vars(config.sketches), vars(Sketches())
    unset = (key for key in ("sigma", "sigma_512", "detector") if own[key] == default[key])
    return dataclasses.replace(
        config.sketches, **{key: vars(trained.sketches)[key] for key in unset}
    )


def open_init(config: Config, role: str) -> tuple[Config, Pretrained | None]:
    """For a recipe of one network: the `init` weights, and the config with their architecture."""
    trained = _as_trained(config, bool(config.init))
    if trained or not config.init:
        return trained or config, None
    network = open_role(config.init, role)
    return with_shapes(config, [network]), network


def open_given(config: FtrConfig) -> tuple[FtrConfig, Given]:
    """All the weights that a fresh run was given, and the config with their architecture."""
    stages = config.stages
    stage_weights = {} if config.lama else {name: one.weights for name, one in vars(stages).items()}
    if trained := _as_trained(config, bool(config.init) or any(stage_weights.values())):
        return trained, {}
    require(config.init or config.config != "finetune", "the finetune preset needs --init WEIGHTS")
    require(
        not (config.init and stage_weights.get("lama")),
        "--init and --stages.lama.weights both name a generator; give one",
    )
    given = _open_generator(config) if config.init or stage_weights.get("lama") else {}
    if config.mode == "test" and given:
        config = dataclasses.replace(config, lama="encoder" not in given)
    require(
        not (config.lama and "encoder" in given),
        f"{config.init} is a ZITS model, and this run trains LaMa alone; add --lama false",
    )
    if config.lama:
        return with_shapes(config, given.values()), given

    for name in ("tsr", "ssu"):
        if source := stage_weights.get(name):
            given[_STAGE_ROLES[name]] = open_role(source, _STAGE_ROLES[name])
    if config.sketches.detector:
        given["detector"] = open_role(config.sketches.detector, "detector")
    if "encoder" in given:
        config, given = complete_zits(config, given)
    return with_shapes(config, given.values()), given


def _open_generator(config: FtrConfig) -> Given:
    source = config.init or config.stages.lama.weights or ""
    given = open_pretrained(source, for_training=config.mode == "train")
    require("generator" in given, f"{source} holds no generator, but: {', '.join(given)}")
    if not config.init and (beside := config.stages.lama.discriminator):
        given["discriminator"] = open_role(beside, "discriminator", for_training=True)
    if config.init and not config.init_step:  # A new run, not a continuation.
        for network in given.values():
            network.moments.clear()
    return given


def complete_zits(config: FtrConfig, given: Given) -> tuple[FtrConfig, Given]:
    """Add what belongs with a trained ZITS generator: its companions, and its kind of sketch."""
    missing = (role for role in ("transformer", "upsampler", "detector") if role not in given)
    given = given | find_companions(given["generator"], missing)
    sketches = _sketches_like(config, given["generator"].config or load_config(FtrConfig, "zits"))
    if "detector" in given:
        sketches = dataclasses.replace(sketches, detector=os.fspath(given["detector"].source))
    return dataclasses.replace(config, sketches=sketches), given


def plan_stages(config: FtrConfig, given: Given) -> dict[str, PhotoConfig]:
    """The config of each stage that must be trained first, checked as far as it can be now."""
    if config.lama or _as_trained(config, brings_weights=False):
        return {}
    names = [name for name, role in _STAGE_ROLES.items() if role not in given]
    if config.mode == "test":
        flags = " and ".join(f"--stages.{name}.weights" for name in names)
        require(not (given and names), f"testing these ZITS weights also needs {flags}")
        return {}
    return {name: as_stage(_stage_config(config, name), name, config) for name in names}


def _stage_config(config: FtrConfig, name: str) -> PhotoConfig:
    kind = {"lama": FtrConfig, "tsr": TsrConfig, "ssu": SsuConfig}[name]
    stage: Stage = getattr(config.stages, name)
    inherited = {one.name for one in dataclasses.fields(kind)} - {"stages", "scores"}
    values = {key: value for key, value in vars(config).items() if key in inherited}
    values |= {"init": None, "schedule_steps": None}
    if name == "lama":
        values |= {"lama": True, "max_size": 0}
    if name == "ssu":
        values["size"] = config.transformer.size
    return kind(**values | stage.own_settings())


def describe_plan(config: FtrConfig, given: Given, planned: dict[str, PhotoConfig]) -> str:
    lines = ["stages:"]
    for name, role in _STAGE_ROLES.items():
        if stage := planned.get(name):
            length = (
                f"{stage.steps:,} steps" if stage.steps else f"{getattr(stage, 'epochs', 0)} epochs"
            )
            lines.append(f"  {name:<5}{length} of {stage.batch_size}, in {stage.folder}")
        else:
            lines.append(f"  {name:<5}given: {given[role].source}")
    lines.append(f"  ftr  {config.steps:,} steps of {config.batch_size}, in {config.folder}")
    return "\n".join(lines)


def trained_by(name: str, stage: PhotoConfig) -> Given:
    """What a finished stage hands on: its best checkpoint."""
    networks = open_pretrained(stage.folder, for_training=True)
    return networks if name == "lama" else {_STAGE_ROLES[name]: networks[_STAGE_ROLES[name]]}

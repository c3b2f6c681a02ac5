"""A run's stages: their settings, and the plan that a launch prints."""

import dataclasses

from recipes.rl.config import Config
from recipes.rl.losses import check_loss_names
from toolkit import require, stage_config


def plan_stages(config: Config) -> list[Config]:
    """Return the config of each stage before the last."""
    stages = []
    for name, stage in config.stages.items():
        overrides = {key: value for key, value in vars(stage).items() if value is not None}
        schedule = dataclasses.replace(config.schedule, lr=overrides.pop("lr", config.schedule.lr))
        stages.append(stage_config(config, name, type(config), **overrides, schedule=schedule))
    return stages


def check_stages(config: Config) -> None:
    """Refuse an unknown loss in any stage, and demonstrations that no stage learns from."""
    stages = [*plan_stages(config), config]
    for stage in stages:
        check_loss_names(stage)
    require(
        not config.data or any(stage.losses.get("demonstrations") for stage in stages),
        "no loss uses --data; to imitate it, add --losses.demonstrations 1",
    )

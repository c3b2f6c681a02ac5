"""A run's stages: their settings, and the plan that a launch prints."""

import dataclasses
import re

from recipes.rl.config import Config
from recipes.rl.losses import check_loss_names
from toolkit import as_stage, require


def earlier_stages(config: Config) -> dict[str, Config]:
    """The config of each stage before the last. Each is a separate run in `stages/NAME`."""
    stages = {}
    for name, stage in config.stages.items():
        require(
            re.fullmatch(r"[\w-]+", name), f"the stage name {name!r} must be letters, digits or _"
        )
        overrides = {key: value for key, value in vars(stage).items() if value is not None}
        schedule = dataclasses.replace(config.schedule, lr=overrides.pop("lr", config.schedule.lr))
        overrides |= {"schedule": schedule, "schedule_steps": None, "stages": {}}
        stages[name] = as_stage(dataclasses.replace(config, **overrides), name, config)
    return stages


def describe_plan(config: Config) -> str:
    lines = ["stages:"]
    for name, stage in [*earlier_stages(config).items(), ("(last)", config)]:
        losses = " + ".join(f"{weight:g} {loss}" for loss, weight in stage.losses.items() if weight)
        forcing = f", teacher forcing {stage.teacher_forcing}" if stage.teacher_forcing else ""
        length = f"{'up to ' * stage.stop.is_set}{stage.steps:,} steps"
        lines.append(f"  {name}: {length} of {losses}{forcing}")
    return "\n".join(lines)


def check_stages(config: Config) -> None:
    """Refuse an unknown loss in any stage, and demonstrations that no stage learns from."""
    stages = [*earlier_stages(config).values(), config]
    for stage in stages:
        check_loss_names(stage)
    require(
        not config.data or any(stage.losses.get("demonstrations") for stage in stages),
        "no loss uses --data; to imitate it, add --losses.demonstrations 1",
    )

"""What every training loop needs, whatever its task. `docs/toolkit.md` lists the public names."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from toolkit.checkpoints import newest_checkpoint as newest_checkpoint
    from toolkit.clock import Clock as Clock
    from toolkit.command_line import launch as launch
    from toolkit.config import RunConfig as RunConfig
    from toolkit.config import load_config as load_config
    from toolkit.errors import UserError as UserError
    from toolkit.loader import Draw as Draw
    from toolkit.loader import SkipSample as SkipSample
    from toolkit.loader import infinite_loader as infinite_loader
    from toolkit.metrics import Evaluation as Evaluation
    from toolkit.metrics import Means as Means
    from toolkit.run import Run as Run
    from toolkit.schedules import Schedule as Schedule
    from toolkit.schedules import set_learning_rate as set_learning_rate
    from toolkit.speed import Speed as Speed
    from toolkit.speed import measure_speed as measure_speed
    from toolkit.speed import measure_step as measure_step
    from toolkit.updates import evaluating as evaluating
    from toolkit.updates import frozen as frozen
    from toolkit.updates import mean_losses as mean_losses
    from toolkit.updates import micro_batches as micro_batches
    from toolkit.updates import step_optimizer as step_optimizer

_MODULES = {
    "Clock": "clock",
    "Draw": "loader",
    "Evaluation": "metrics",
    "Means": "metrics",
    "Run": "run",
    "RunConfig": "config",
    "Schedule": "schedules",
    "SkipSample": "loader",
    "Speed": "speed",
    "UserError": "errors",
    "evaluating": "updates",
    "frozen": "updates",
    "infinite_loader": "loader",
    "launch": "command_line",
    "load_config": "config",
    "mean_losses": "updates",
    "measure_speed": "speed",
    "measure_step": "speed",
    "micro_batches": "updates",
    "newest_checkpoint": "checkpoints",
    "set_learning_rate": "schedules",
    "step_optimizer": "updates",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    # Lazy, so that configs and `--help` do not wait for torch.
    if name not in _MODULES:
        raise AttributeError(f"module 'toolkit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"toolkit.{_MODULES[name]}"), name)

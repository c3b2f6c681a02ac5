"""An earlier stage of a run, which is a run of its own in `stages/NAME`."""

import dataclasses

from toolkit.checkpoint import run_folder
from toolkit.config import settings
from toolkit.config.run_config import Config, RunConfig
from toolkit.data.sampling import check_batch_size
from toolkit.distributed.launching import launched_processes
from toolkit.errors import UserError


def as_stage(stage: Config, name: str, run: RunConfig) -> Config:
    """The stage's config in its own folder. What would be refused later is refused now."""
    stage = dataclasses.replace(stage, path=str(run.folder / "stages" / name), resume=None)
    try:
        settings.check_settings(stage)
        if stage.mode == "train":
            check_batch_size(stage.batch_size, stage.accumulate, launched_processes())
            run_folder.review_changes(stage, {}, None)
    except UserError as error:
        raise UserError(f"in the stage {name}, {error}") from None
    return stage

"""An earlier stage of a run, which is a run of its own in `stages/NAME`."""

import dataclasses

from toolkit import run_folder, settings
from toolkit.config import Config, RunConfig
from toolkit.errors import UserError
from toolkit.launching import launched_processes
from toolkit.loader import check_batch_size


def as_stage(stage: Config, name: str, run: RunConfig) -> Config:
    """The stage's config in its own folder. What would be refused later is refused now."""
    stage = dataclasses.replace(stage, path=str(run.folder / "stages" / name), resume=None)
    try:
        settings.check(stage)
        if stage.mode == "train":
            check_batch_size(stage.batch_size, stage.accumulate, launched_processes())
            run_folder.review_changes(stage, {}, None)
    except UserError as error:
        raise UserError(f"in the stage {name}, {error}") from None
    return stage

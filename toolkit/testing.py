"""Which checkpoints a launch tests, and its record of each test."""

from collections.abc import Iterator
from pathlib import Path

from toolkit import checkpoints, files, processes, run_folder
from toolkit.config import RunConfig
from toolkit.errors import UserError, require, say
from toolkit.metrics import Evaluation, format_values


def chosen_checkpoints(config: RunConfig, every: int, trained: int) -> Iterator[tuple[Path, int]]:
    """Each with its step. Every process must take them all."""
    for folder in processes.on_main(lambda: _untested(config, every, trained)):
        manifest = files.read_json(folder / checkpoints.MANIFEST)
        require(
            all(other == manifest for other in processes.gather(manifest)),
            f"the processes see different checkpoints at {folder}",
        )
        yield folder, manifest["step"]
    if config.mode == "train":
        processes.on_main(lambda: run_folder.mark_finished(config.folder))


def _untested(config: RunConfig, every: int, trained: int) -> list[Path]:
    """In test mode those that `resume` names, thinned to multiples of `every`; else the best."""
    if config.resume and config.mode == "test":
        found = checkpoints.whole(checkpoints.expand(config.resume))
        steps = {one: files.read_json(one / checkpoints.MANIFEST)["step"] for one in found}
        require(steps, f"every checkpoint at {config.resume} is damaged")
        wanted = checkpoints.nearest_multiples(list(steps.values()), every or 1)
        return [folder for folder, step in steps.items() if step in wanted]
    best = checkpoints.in_run(config.folder) and checkpoints.best_or_newest(config.folder)
    if not best:
        raise UserError(
            f"{config.folder} has no checkpoint to test; name a run with --path, "
            "or weights with --init"
        )
    if config.mode == "train" and run_folder.has_final_result(config.folder, best):
        say(f"finished at step {trained}; {best} is already tested")
        return []
    return [best]


def record(
    config: RunConfig, evaluation: Evaluation, tested: Path | str, step: int, data: str | None
) -> None:
    """`tested` is one of our checkpoints, or the name of something else."""
    require(
        len(set(processes.gather((step, tested)))) == 1,
        "the processes tested different checkpoints",
    )

    def write() -> None:
        held_out = f"the validation part of {config.data or 'the built-in data'}"
        result = {
            **evaluation.means,
            "training_steps": step,
            "checkpoint": str(tested),
            "weights": checkpoints.weights_id(tested) if isinstance(tested, Path) else None,
            "data": data or config.val_data or held_out,
            "after_training": config.mode == "train",
            "tasks": evaluation.tasks,
        }
        run_folder.add_result(config.folder, result)

    processes.on_main(write)
    headline = {key: value for key, value in evaluation.means.items() if "/" not in key}
    say(f"test of {tested}: {format_values(headline)}")

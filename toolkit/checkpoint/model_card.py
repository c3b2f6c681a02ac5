"""What an export says of its training: how far that came, and what the weights scored."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tabulate import tabulate

from toolkit.checkpoint import run_folder
from toolkit.checkpoint.models import SavedModel
from toolkit.checkpoint.results import read_results
from toolkit.checkpoint.storage import weights_id
from toolkit.console import logger

_NOT_SCORES = ("training_steps", "num_tasks_evaled")
_SPLITS = {
    "test": "the test set",
    "validation": "the validation set, which may have chosen these weights, so they are no test",
}


def headline_scores(result: Mapping[str, Any]) -> dict[str, float]:
    """Return the overall scores in an entry of `results.json`."""
    return {
        key: value
        for key, value in result.items()
        if type(value) in (int, float) and "/" not in key and key not in _NOT_SCORES
    }


def training_record(model: SavedModel | Path | None) -> dict[str, Any]:
    """Return the step and scores of a model that Steadyloop trained. Warn if it is unfinished."""
    if not isinstance(model, SavedModel):
        return {}
    record = model.manifest.get("training") or _from_run(model)
    if record.get("unfinished"):
        logger.warning(
            f"the run has not finished; these are its weights at step {record['step']:,}"
        )
    return record


def _from_run(model: SavedModel) -> dict[str, Any]:
    step, best = model.manifest["step"], model.manifest.get("best")
    run = run_folder.owner(model.folder.resolve()) if "clock" in model.manifest else None
    record = {"step": step, "unfinished": bool(run and not run_folder.is_finished(run))}
    weights = weights_id(model.folder)
    # A test that the user launched later may have been of any data, even the training set.
    for result in reversed(read_results(run) if run else []):
        if result["after_training"] and result.get("weights") == weights:
            scores = {"split": result["split"], "scores": headline_scores(result)}
            return record | scores | {"samples": result.get("num_tasks_evaled")}
    if best and best["step"] == step:
        record |= {"split": "validation", "scores": {best["metric"]: best["value"]}}
    return record


def training_section(record: Mapping[str, Any]) -> str:
    """Describe a `training_record` in Markdown, for the end of a card."""
    if not record:
        return ""
    text = f"\n## Training\n\nTrained with Steadyloop, and saved at step {record['step']:,}."
    text += " **The run had not finished.**" * record["unfinished"]
    if not record.get("scores"):
        return f"{text} These weights have no recorded scores.\n"
    count = record.get("samples")
    samples = f"{count:,} sample{'s' * (count > 1)} of " if count else ""
    table = tabulate(record["scores"].items(), ["Score", "Value"], "github", floatfmt=".4g")
    return f"{text} The scores are from {samples}{_SPLITS[record['split']]}.\n\n{table}\n"

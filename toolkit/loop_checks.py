"""Refusing, at a loop's first step or first validation, what would spoil its run later."""

import difflib
from collections.abc import Collection

import torch
from torch import Tensor

from toolkit import files
from toolkit.config import unread
from toolkit.config.run_config import RunConfig
from toolkit.console import logger
from toolkit.errors import require
from toolkit.performance.options import Performance


def check_first_step(config: RunConfig, performance: Performance, unseeded: Tensor | None) -> None:
    """Refuse a setting that the loop has ignored, and random numbers that would not repeat.

    `unseeded` is the state of torch's generator before the step, if nothing has seeded the step.
    """
    unread.require_read(config, "data", "test_data", "group_by")
    # A loop may open its validation data only when it first validates.
    if not files.user_path(config.val_data or "").exists():
        unread.require_read(config, "val_data")
    require(
        not config.compile or "compile" in performance.requests,
        "--compile would have no effect, because this loop calls neither run.performance.compile "
        "nor compile_regions",
    )
    require(
        unseeded is None or unseeded.equal(torch.get_rng_state()),
        "this loop draws random numbers that a resume will not repeat. Loop with "
        "`for batch in run.batches(...)` or `while not run.finished`",
    )


def misspelling_of(best: str, reported: Collection[str]) -> str | None:
    """Describe the near miss, if `best` is one. Any other name may still be reported later."""
    names = sorted(set(reported) - {"num_tasks_evaled"})
    problem = f"best={best!r} is not among the validation's metrics ({', '.join(names)})"
    overlapping = [n for n in names if n.lower() in best.lower() or best.lower() in n.lower()]
    if close := difflib.get_close_matches(best, names, n=1) or overlapping:
        return f"{problem}; did you mean {close[0]!r}?"
    logger.warning(f"{problem}. Until it is, no best checkpoint is kept")
    return None

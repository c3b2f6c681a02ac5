"""`steadyloop check`: launch a script in several ways, and print a line for each promise."""

import os
import tempfile
import textwrap
from collections.abc import Sequence
from pathlib import Path

from toolkit.errors import require

DEFAULT_STEPS = 6
_INDENT = " " * 13


def check_script(
    script: str | Path,
    flags: Sequence[str] = (),
    steps: int = DEFAULT_STEPS,
    resume_with: Sequence[str] = (),
) -> bool:
    """Print whether a training script keeps each promise. Returns False if one is broken.

    It hides the GPUs from this process and forks it, so call it under a main guard, and before any
    work with torch.

    Args:
        script: A Python file that trains with a torch optimiser, inside a `Run` or not.
        flags: Its command line, in which `{dir}` stands for a fresh folder.
        steps: How many steps each launch takes. Without a `Run`, the fewest.
        resume_with: Flags to add after a kill. One with a `*` stands for its newest match.
    """
    script = Path(script).absolute()
    require(script.is_file(), f"{script} is not a file; name the script that you would launch")
    require(steps >= 4, "check needs at least 4 steps: to validate, save, be killed and go on")
    require("WORLD_SIZE" not in os.environ, "check starts its own processes; use no launcher")
    os.environ.update(CUDA_VISIBLE_DEVICES="", ACCELERATE_USE_CPU="true", WANDB_MODE="disabled")
    print(f"Checking {script.name} on the CPU, in temporary folders", flush=True)

    from toolkit.check.promises import Promises
    from toolkit.check.trace import Plan

    is_kept = True
    with tempfile.TemporaryDirectory(prefix="steadyloop-check-") as scratch:
        plan = Plan(script, tuple(flags), steps, Path(scratch).resolve(), tuple(resume_with))
        for verdict in Promises(plan).verdicts():
            is_kept &= verdict.outcome != "BROKEN"
            print(verdict.outcome.ljust(len(_INDENT)) + verdict.promise, flush=True)
            details = [verdict.finding, verdict.cause and f"likely cause: {verdict.cause}"]
            for detail in filter(None, details):
                print(textwrap.indent(detail, _INDENT), flush=True)
    return is_kept

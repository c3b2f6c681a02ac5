"""Ordinary PyTorch habits that would spoil a run in silence, and what to tell their owner."""

import difflib
import sys
from collections.abc import Mapping

import torch

from toolkit.checkpoint import run_folder
from toolkit.checkpoint.resuming import saved_settings
from toolkit.config.run_config import RunConfig
from toolkit.console import logger
from toolkit.data.fingerprints import fingerprint
from toolkit.distributed import processes
from toolkit.errors import require
from toolkit.files import user_path

UNKNOWN_EPOCH = (
    "--epochs needs the data's length here: pass Run(config, epoch_size=len(data)) and take the "
    "length of the run from run.schedule_steps, or use --steps"
)
_DDP_ADVICE = {
    "mark a variable ready only once": (
        "DDP saw a parameter's gradient twice, as it does with reentrant gradient checkpointing. "
        "Checkpoint with use_reentrant=False, or pass "
        "Run(config, ddp_options={'find_unused_parameters': False})"
    ),
    "finished reduction in the prior iteration": (
        "DDP is waiting for gradients that the last backward pass did not give. Give each forward "
        "pass of a prepared model its backward pass, evaluate inside `evaluating(model)`, and "
        "leave find_unused_parameters on if some parameters go unused"
    ),
}


def explain_ddp(error: BaseException | None) -> str | None:
    text = str(error) if isinstance(error, RuntimeError) else ""
    return next((advice for sign, advice in _DDP_ADVICE.items() if sign in text), None)


class LoopWatch:
    """Looks once at a launch's first step, and once at its first validation."""

    def __init__(self, best: str | None) -> None:
        self.is_seeded = False
        self.validated: set[str] = set()
        self._best = best
        self._generator: torch.Tensor | None = None

    def start(self) -> None:
        self._generator = torch.get_rng_state()

    def end_step(self) -> bool:
        """Whether this was the first step."""
        generator, self._generator = self._generator, None
        if generator is None:
            return False
        if not (self.is_seeded or generator.equal(torch.get_rng_state())):
            logger.warning(
                "this loop draws random numbers that a resume will not repeat. Loop with "
                "`for batch in run.batches(...)` or `while not run.finished`, which seed each step"
            )
        return True

    def mistyped_best(self, has_best: bool) -> str | None:
        """Why to stop, if `best` is nearly a reported name. Any other may yet be reported."""
        if not (self._best and self.validated):
            return None
        best, self._best = self._best, None
        if has_best or best in self.validated:
            return None
        names = sorted(self.validated - {"num_tasks_evaled"})
        problem = f"best={best!r} is not among the validation's metrics ({', '.join(names)})"
        close = difflib.get_close_matches(best, names, n=1) or [
            name for name in names if name.lower() in best.lower() or best.lower() in name.lower()
        ]
        if not close:
            logger.warning(f"{problem}. Until it is, no best checkpoint is kept")
        return f"{problem}; did you mean {close[0]!r}?" if close else None


def warn_of_unread_init(init: str) -> None:
    logger.warning(
        f"--init {init} has no effect unless this recipe loads it: call "
        "run.load_init(model=model), or load it yourself under `if run.is_fresh`"
    )


def warn_of_idle_process(batches: int) -> None:
    if batches < processes.world_size() and "torchmetrics" in sys.modules:
        logger.warning(
            "a process has no samples to evaluate, on which a torchmetrics metric.compute() may "
            "crash or hang; call toolkit.compute_metric(metric) instead"
        )


def check_other_data(config: RunConfig, fingerprints: Mapping[str, str]) -> None:
    """Refuse a resume with other `--data`, where the recipe gives no fingerprint of it."""
    if config.mode != "train" or fingerprints or "data" in config.may_change:
        return
    run_folder.check_usable(config)
    if (origin := run_folder.origin(config)) is None:
        return
    old, new = saved_settings(type(config), origin).data, config.data
    if old == new:
        return
    old_exists, new_exists = (bool(name and user_path(name).exists()) for name in (old, new))
    if old and new_exists and not old_exists:
        logger.warning(
            f"{old} is gone, so {new} is taken to be the same data. To have that checked, pass "
            "Run(config, data={'data': fingerprint(config.data)})"
        )
        return
    require(
        old_exists and new_exists and fingerprint(old) == fingerprint(new),
        f"{origin} was trained on other data ({old} -> {new}). Start a new run with another "
        "--path, adding --init to begin from this one's weights",
    )

"""Finding the folders that `accelerator.save_state` writes. They have no manifest."""

import re
import zipfile
from pathlib import Path

from toolkit.console import logger

# The main process writes it after the weights and optimisers, and before any registered objects.
_RANDOM_STATES = "random_states_0.pkl"


def newest_saved_state(folder: Path) -> Path | None:
    """Of those in `folder` or its `checkpoints`, the highest numbered that looks complete."""
    found = [
        *folder.glob(_RANDOM_STATES),
        *folder.glob(f"*/{_RANDOM_STATES}"),
        *folder.glob(f"checkpoints/*/{_RANDOM_STATES}"),
    ]
    states = sorted((path.parent for path in found), key=_age, reverse=True)
    for state, older in zip(states, [*states[1:], None], strict=False):
        names = _archives(state) | (_archives(older) if older else set())
        if all(zipfile.is_zipfile(state / name) for name in {_RANDOM_STATES, *names}):
            return state
        logger.warning(f"the checkpoint {state} was not written to its end; skipping it")
    return None


def _age(state: Path) -> tuple[list[int], int]:
    return list(map(int, re.findall(r"\d+", state.name))), state.stat().st_mtime_ns


def _archives(state: Path) -> set[str]:
    """Its `torch.save` files, but for the generators, whose number follows the processes'."""
    paths = (path for path in state.iterdir() if path.suffix in (".bin", ".pkl", ".pt"))
    return {path.name for path in paths if not path.name.startswith(("random_states", "."))}

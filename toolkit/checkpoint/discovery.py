"""Finding checkpoints, choosing among them, and pruning them."""

import bisect
import itertools
import re
import shutil
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from toolkit import files
from toolkit.checkpoint.storage import (
    PARTIAL_PREFIX,
    DamagedCheckpoint,
    manifest_of,
    verify,
)
from toolkit.console import logger
from toolkit.errors import require

BEST = "best.json"
# The main process writes it after the weights and optimisers, and before any registered objects.
_RANDOM_STATES = "random_states_0.pkl"


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def verified(candidates: Iterable[Path]) -> Iterator[Path]:
    """Yield the candidates that pass `verify`, and warn of each of the others."""
    for folder in candidates:
        try:
            verify(folder)
        except DamagedCheckpoint as damage:
            logger.warning(f"{damage}; skipping it")
        else:
            yield folder


def _numbered(folders: Iterable[Path]) -> list[Path]:
    order = {}
    for path in folders:
        with suppress(FileNotFoundError):  # A running job may prune it at any moment.
            if re.fullmatch(r"step-\d+", path.name) and path.is_dir():
                order[path] = step_of(path), path.stat().st_mtime_ns
    return sorted(order, key=order.__getitem__)


def checkpoints_in_run(run: Path) -> list[Path]:
    """Return the checkpoints of the run folder `run`, unverified, by rising step."""
    return _numbered(run.glob("checkpoints/step-*"))


def checkpoints_under(folder: Path) -> list[Path]:
    """Return the checkpoints that a path stands for, unverified, by rising step.

    The path is a checkpoint, a folder of them, a run, or an experiment: a folder of runs.
    """
    if manifest_of(folder) or _numbered([folder]):
        return [folder]
    return (
        _numbered(folder.glob("step-*"))
        or checkpoints_in_run(folder)
        or _numbered(folder.glob("*/checkpoints/step-*"))
    )


def find_checkpoints(pattern: str) -> list[Path]:
    """Return the checkpoints that a user's path or glob stands for. Finding none is an error."""
    path, matches = files.user_path(pattern), files.matching(pattern)
    # A file inside a checkpoint stands for the checkpoint.
    folders = (one.parent if one.is_file() and manifest_of(one.parent) else one for one in matches)
    found = list(dict.fromkeys(itertools.chain.from_iterable(map(checkpoints_under, folders))))
    advice = "; another program's weights go with --init" if path.is_file() else ""
    require(found, f"there is no checkpoint at {pattern}{advice}")
    return found


def newest_checkpoint(folder: str | Path) -> Path | None:
    """Return the whole checkpoint with the highest step, or None.

    Damaged ones are skipped with a warning.

    Args:
        folder: A run, or a folder of runs or of checkpoints. If it has none of ours, the folders
            of `accelerator.save_state` count, by the number in their names.
    """
    folder = files.user_path(folder)
    newest = next(verified(reversed(checkpoints_under(folder))), None)
    return newest or newest_saved_state(folder)


def newest_manifest(
    checkpoints: Sequence[Path], only: Collection[str] = ()
) -> tuple[Path, dict[str, Any]] | None:
    """Return the newest checkpoint whose manifest and `only` files are whole, and the manifest."""
    for folder in reversed(checkpoints):
        with suppress(DamagedCheckpoint):
            return folder, verify(folder, only)
    return None


def best_record(folder: Path) -> dict[str, Any] | None:
    """Return the `step`, `metric` and `value` of the best of the checkpoints in `folder`.

    It comes from the newest manifest, which can be verified. `best.json` is a copy for people.
    """
    newest = newest_manifest(_numbered(folder.glob("step-*")))
    return newest[1].get("best") if newest else None


def best_or_newest(folder: Path) -> Path | None:
    """Return the checkpoint to test or use: the one that scored best, else the newest.

    A folder of runs, such as a sweep's, stands for its best run.
    """
    candidates = checkpoints_under(folder)[::-1]
    if len(parents := {candidate.parent for candidate in candidates}) > 1:
        candidates = checkpoints_under(_best_run(folder, sorted(parents)))[::-1]
    if len(candidates) > 1 and (record := best_record(candidates[0].parent)):
        best = candidates[0].with_name(checkpoint_name(record["step"]))
        candidates.sort(key=lambda candidate: candidate != best)
    return next(verified(candidates), None)


def _best_run(folder: Path, parents: list[Path]) -> Path:
    """Choose among the runs that hold these `checkpoints` folders, if their scores compare."""
    scores, scales = {}, set()
    for parent in parents:
        _, manifest = newest_manifest(checkpoints_under(parent)) or (None, {})
        if best := manifest.get("best"):
            scores[parent.parent] = best["value"] * (-1 if best.get("better") == "lower" else 1)
            validation = manifest.get("data", {}).get("val_data")
            scales.add((manifest["recipe"], best["metric"], best.get("better"), validation))
    names = files.count_and_name([parent.parent.name for parent in parents])
    require(
        len(scales) == 1 and next(iter(scales))[2],
        f"{folder} holds runs whose validation scores do not tell the best: {names}. Name one",
    )
    run = max(scores, key=scores.__getitem__)
    logger.info(f"using {run}, which validated best of the runs in {folder}")
    return run


def nearest_multiples(steps: Sequence[int], every: int) -> list[int]:
    """Thin steps to the one nearest each of 0, `every`, ..., up to the first past the last."""
    ordered = sorted(set(steps))
    # Only the multiples on either side of a step can be nearest to it.
    multiples = {0} | {n * every for step in ordered for n in (step // every, -(-step // every))}
    nearest = set()
    for multiple in multiples if ordered else ():
        place = bisect.bisect(ordered, multiple)
        neighbours = ordered[max(place - 1, 0) : place + 1]
        nearest.add(min(neighbours, key=lambda step: abs(step - multiple)))
    return sorted(nearest)


def prune(run: Path, keep: int, best_step: int | None) -> None:
    """Remove all but the newest `keep` and the best. 0 keeps all, and a link is always kept."""
    for folder in checkpoints_in_run(run)[:-keep] if keep else []:
        if step_of(folder) != best_step and not folder.is_symlink():
            # It is renamed first, since a half-removed folder must not look like a checkpoint.
            shutil.rmtree(folder.rename(folder.with_name(PARTIAL_PREFIX + folder.name)))


def rewind(run: Path, step: int) -> None:
    """Set aside the checkpoints after `step`, and delete unfinished saves."""
    for partial in run.glob(f"checkpoints/{PARTIAL_PREFIX}step-*"):
        shutil.rmtree(partial)
    for folder in checkpoints_in_run(run):
        if step_of(folder) > step:
            names = (f"{folder.name}{f'-{n}' if n else ''}" for n in itertools.count())
            places = (run / "checkpoints" / "set-aside" / name for name in names)
            place = next(place for place in places if not place.exists())
            place.parent.mkdir(exist_ok=True)
            if folder.is_symlink():  # A relative link would lead nowhere once it had moved.
                place.symlink_to(folder.resolve())
                folder.unlink()
            else:
                folder.rename(place)
            logger.warning(f"moved {folder.name} to {place}")


def newest_saved_state(folder: Path) -> Path | None:
    """Find the newest complete `accelerator.save_state` in `folder` or its `checkpoints`."""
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
    """List a state's `torch.save` files.

    The generators' are left out, as each process has its own.
    """
    paths = (path for path in state.iterdir() if path.suffix in (".bin", ".pkl", ".pt"))
    return {path.name for path in paths if not path.name.startswith(("random_states", "."))}

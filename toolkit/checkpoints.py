"""Checkpoint folders: writing one atomically, proving it whole, finding and pruning them.

A checkpoint is `step-NNNNNNNN/`, with a manifest of its other files' sizes and checksums. An
exported model has the same form under any name.
"""

import glob
import hashlib
import importlib.metadata
import itertools
import json
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from toolkit import files
from toolkit.errors import UserError, require, warn

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
BEST = "best.json"
_PARTIAL = ".partial-"
_LIBRARIES = ("steadyloop", "torch", "accelerate", "datasets", "safetensors", "numpy")


class DamagedCheckpoint(UserError):
    def __init__(self, folder: Path, cause: str) -> None:
        super().__init__(f"the checkpoint {folder} is damaged: {cause}")


def name_for(step: int) -> str:
    return f"step-{step:08d}"


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


@contextmanager
def writing(folder: Path, manifest: dict[str, Any]) -> Iterator[Path]:
    """Yield a hidden folder to fill. It takes the name `folder` once all of it is on the disk."""
    partial = folder.with_name(_PARTIAL + folder.name)
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        yield partial
        listed = {}
        for path in sorted(partial.iterdir()):
            files.sync(path)
            listed[path.name] = {"bytes": path.stat().st_size, "sha256": _sha256(path)}
        head = {"format_version": FORMAT_VERSION, **manifest}
        files.write_json(partial / MANIFEST, {**head, "files": listed, "versions": _versions()})
        files.sync(partial)
        partial.rename(folder)
        files.sync(folder.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def _versions() -> dict[str, str]:
    found = (next(iter(importlib.metadata.distributions(name=name)), None) for name in _LIBRARIES)
    return {library.name: library.version for library in found if library}


def manifest_of(folder: Path) -> dict[str, Any] | None:
    """The manifest, unverified, if `folder` has a readable one."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return None
    return manifest if isinstance(manifest, dict) and "format_version" in manifest else None


def check_version(version: object, what: Path) -> None:
    require(
        isinstance(version, int) and version <= FORMAT_VERSION,
        f"{what} has format version {version}, and this Steadyloop reads up to {FORMAT_VERSION}: "
        "upgrade Steadyloop",
    )


def verify(folder: Path) -> dict[str, Any]:
    """The manifest of a checkpoint whose every file is as it was written."""
    manifest = manifest_of(folder)
    if manifest is None:
        raise DamagedCheckpoint(folder, f"{MANIFEST} is missing or unreadable")
    check_version(manifest["format_version"], folder)
    if not manifest.get("files"):
        raise DamagedCheckpoint(folder, f"{MANIFEST} lists no files")
    for name, written in manifest["files"].items():
        path = folder / name
        if not path.is_file():
            raise DamagedCheckpoint(folder, f"{name} is missing")
        if path.stat().st_size != written["bytes"] or _sha256(path) != written["sha256"]:
            raise DamagedCheckpoint(folder, f"{name} was cut short or altered")
    return manifest


def weights_id(folder: Path) -> str:
    """Equal for two checkpoints only if their weights are."""
    listed = files.read_json(folder / MANIFEST)["files"]
    return files.digest(one["sha256"] for name, one in listed.items() if ".safetensors" in name)


def whole(candidates: Iterable[Path]) -> Iterator[Path]:
    """Those that pass `verify`, with a warning for each of the others."""
    for folder in candidates:
        try:
            verify(folder)
        except DamagedCheckpoint as damage:
            warn(f"{damage}; skipping it")
        else:
            yield folder


def _numbered(folders: Iterable[Path]) -> list[Path]:
    named = (path for path in folders if re.fullmatch(r"step-\d+", path.name) and path.is_dir())
    return sorted(named, key=lambda path: (step_of(path), path.stat().st_mtime_ns))


def in_run(run: Path) -> list[Path]:
    """A run's own checkpoints, unverified, by rising step."""
    return _numbered(run.glob("checkpoints/step-*"))


def under(folder: Path) -> list[Path]:
    """The checkpoints that a path stands for, unverified, by rising step.

    The path is a checkpoint, a folder of them, a run, or an experiment: a folder of runs.
    """
    if manifest_of(folder) or _numbered([folder]):
        return [folder]
    return (
        _numbered(folder.glob("step-*"))
        or in_run(folder)
        or _numbered(folder.glob("*/checkpoints/step-*"))
    )


def expand(pattern: str) -> list[Path]:
    """The checkpoints that a user's path or glob stands for; at least one."""
    path = Path(pattern).expanduser()
    matches = [path] if path.exists() else map(Path, sorted(glob.glob(str(path))))  # noqa: PTH207
    # A file inside a checkpoint stands for the checkpoint.
    folders = (match.parent if manifest_of(match.parent) else match for match in matches)
    found = list(dict.fromkeys(itertools.chain.from_iterable(map(under, folders))))
    advice = "; another program's weights go with --init" if path.is_file() else ""
    require(found, f"there is no checkpoint at {pattern}{advice}")
    return found


def newest_checkpoint(folder: str | Path) -> Path | None:
    """The whole checkpoint with the highest step, under a run or across an experiment's runs."""
    return next(whole(reversed(under(Path(folder)))), None)


def best_or_newest(folder: Path) -> Path | None:
    """The checkpoint to test or use: the one that scored best, else the newest."""
    candidates = under(folder)[::-1]
    record = candidates[0].parent / BEST if len(candidates) > 1 else None
    if record and record.is_file():
        best = record.with_name(name_for(files.read_json(record)["step"]))
        candidates.sort(key=lambda candidate: candidate != best)
    return next(whole(candidates), None)


def nearest_multiples(steps: Sequence[int], every: int) -> list[int]:
    """Thin steps to the one nearest each of 0, `every`, ..., up to the first past the last."""
    ordered = sorted(set(steps))
    # Only the multiples on either side of a step can be nearest to it.
    multiples = {0} | {n * every for step in ordered for n in (step // every, -(-step // every))}
    nearest = (min(ordered, key=lambda step: abs(step - multiple)) for multiple in multiples)
    return sorted(set(nearest)) if ordered else []


def prune(run: Path, keep: int, best_step: int | None) -> None:
    """Remove all but the newest `keep` and the best. 0 keeps all."""
    for folder in in_run(run)[:-keep] if keep else []:
        if step_of(folder) != best_step:
            # Renamed first: a half-removed folder must not look like a checkpoint.
            shutil.rmtree(folder.rename(folder.with_name(_PARTIAL + folder.name)))


def rewind(run: Path, step: int) -> None:
    """Clear the way to train on from `step`. Later checkpoints are moved aside, not lost."""
    for partial in run.glob(f"checkpoints/{_PARTIAL}step-*"):
        shutil.rmtree(partial)
    for folder in in_run(run):
        if step_of(folder) > step:
            names = (f"{folder.name}{f'-{n}' if n else ''}" for n in itertools.count())
            places = (run / "checkpoints" / "set-aside" / name for name in names)
            place = next(place for place in places if not place.exists())
            place.parent.mkdir(exist_ok=True)
            warn(f"moved {folder.name} to {folder.rename(place)}")

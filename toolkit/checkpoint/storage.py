"""The checkpoint format: writing a folder atomically, and verifying it.

A checkpoint is `step-NNNNNNNN/`, with a manifest of its other files' sizes and checksums. An
exported model has the same form under any name.
"""

import hashlib
import importlib.metadata
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from toolkit import files
from toolkit.errors import UserError, require

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
PARTIAL_PREFIX = ".partial-"
_LIBRARIES = ("steadyloop", "torch", "accelerate", "datasets", "safetensors", "numpy")


class DamagedCheckpoint(UserError):
    def __init__(self, folder: Path, cause: str) -> None:
        super().__init__(f"the checkpoint {folder} is damaged: {cause}")


@contextmanager
def atomic_checkpoint(folder: Path, manifest: dict[str, Any]) -> Iterator[Path]:
    """Yield a hidden folder to fill. It takes the name `folder` once all of it is on the disk."""
    partial = folder.with_name(PARTIAL_PREFIX + folder.name)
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
    return files.digest(entry["sha256"] for name, entry in listed.items() if ".safetensors" in name)

"""The checkpoint format: writing a folder atomically, and verifying it.

A checkpoint is `step-NNNNNNNN/`, with a manifest of its other files' sizes and checksums, and a
checksum of its own. An exported model has the same form under any name.
"""

import hashlib
import importlib.metadata
import json
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from toolkit import files
from toolkit.checkpoint import migrations
from toolkit.errors import UserError, require

FORMAT_VERSION = 3
MANIFEST = "manifest.json"
METRICS = "metrics.jsonl"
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
        for path in sorted(partial.rglob("*")):
            if path.is_file():
                files.check_not_cut_short(path)
                entry = {"bytes": path.stat().st_size, "sha256": _sha256(path)}
                listed[path.relative_to(partial).as_posix()] = entry
            files.sync(path)
        head = {"format_version": FORMAT_VERSION, **manifest}
        # It goes through JSON first, so that the checksum is of what a reader will get.
        content = json.loads(json.dumps({**head, "files": listed, "versions": _versions()}))
        files.write_json(partial / MANIFEST, {**content, "checksum": _checksum(content)})
        files.sync(partial)
        partial.rename(folder)
        files.sync(folder.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksum(manifest: dict[str, Any]) -> str:
    """Hash a manifest's content and not its bytes, so that other line endings do no harm."""
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


@cache
def _versions() -> dict[str, str]:
    found = (next(iter(importlib.metadata.distributions(name=name)), None) for name in _LIBRARIES)
    return {library.name: library.version for library in found if library}


def manifest_of(folder: Path) -> dict[str, Any] | None:
    """Return the manifest, unverified, if `folder` has a readable one."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except PermissionError as error:
        raise _not_permitted(error) from None
    except (OSError, ValueError, RecursionError):
        return None
    return manifest if isinstance(manifest, dict) and "format_version" in manifest else None


def _not_permitted(error: PermissionError) -> UserError:
    """Make an error that stops the launch.

    A permission can be mended, so it must not count as damage.
    """
    return UserError(f"cannot read {error.filename}: {error.strerror}")


def check_version(version: object, what: Path) -> None:
    require(
        isinstance(version, int) and version <= FORMAT_VERSION,
        f"{what} has format version {version}, and this Steadyloop reads up to {FORMAT_VERSION}: "
        "upgrade Steadyloop",
    )


def verify(folder: Path, only: Collection[str] | None = None) -> dict[str, Any]:
    """Check that a checkpoint is as it was written, and return its manifest.

    Args:
        folder: The checkpoint.
        only: Check just the manifest and these files, which is quick.
    """
    manifest = manifest_of(folder)
    if manifest is None or not isinstance(manifest["format_version"], int):
        raise DamagedCheckpoint(folder, f"{MANIFEST} is missing or unreadable")
    check_version(manifest["format_version"], folder)
    try:
        cause = _manifest_damage(manifest) or _file_damage(folder, manifest, only)
    except PermissionError as error:
        raise _not_permitted(error) from None
    except OSError as error:
        cause = f"a file cannot be read ({error.strerror})"
    except (AttributeError, LookupError, TypeError):
        cause = f"{MANIFEST} was altered"
    if cause:
        raise DamagedCheckpoint(folder, cause)
    return manifest


def _file_damage(
    folder: Path, manifest: dict[str, Any], only: Collection[str] | None
) -> str | None:
    for name, written in manifest["files"].items():
        path = folder / name
        if only is not None and name not in only:
            continue
        if not path.is_file():
            return f"{name} is missing"
        if path.stat().st_size != written["bytes"] or _sha256(path) != written["sha256"]:
            return f"{name} was cut short or altered"
    return None


def _manifest_damage(manifest: dict[str, Any]) -> str | None:
    if not migrations.lacks_checksum(manifest) and manifest["checksum"] != _checksum(manifest):
        return f"{MANIFEST} was altered"
    return None if manifest["files"] else f"{MANIFEST} lists no files"


def weights_id(folder: Path) -> str:
    """Return a hash that is equal for two checkpoints only if their weights are."""
    listed = files.read_json(folder / MANIFEST)["files"]
    return files.digest(entry["sha256"] for name, entry in listed.items() if ".safetensors" in name)

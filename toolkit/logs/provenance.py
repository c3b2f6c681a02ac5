"""What made a run: each launch's command, code and packages, in the run's `launches/`."""

import hashlib
import importlib.metadata
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from datetime import datetime
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any

from toolkit import files
from toolkit.checkpoint import run_folder
from toolkit.checkpoint.mirror import without_credentials
from toolkit.config.loading import CONFIG_FILE
from toolkit.config.run_config import RunConfig
from toolkit.console import logger

_LAUNCHES, _RECORD = "launches", "launch.json"
_STARTED = datetime.now().astimezone()


def record_launch(config: RunConfig, processes: int) -> None:
    """Record this program in the run's folder, and say what has changed since its last launch."""
    run = run_folder.whole_run(config.folder)
    earlier, started = _records(run), _STARTED.isoformat(timespec="milliseconds")
    if earlier and earlier[-1]["time"] == started:
        return
    folder, script = run / _LAUNCHES / f"{len(earlier) + 1:04d}", _script()
    commit, diff = _git("rev-parse", "HEAD"), _git("diff", "HEAD", "--no-ext-diff", "--no-textconv")
    record = {
        "time": started,
        "host": socket.gethostname(),
        "directory": str(Path.cwd()),
        "command": ["python", *map(without_credentials, sys.orig_argv[1:])],
        "repeat": _repeat_command(config, run, processes),
        "commit": commit.strip() or None,
        "has_diff": bool(diff),
        "code": _code_hashes(),
        "packages": _packages(),
    }
    if diff:
        files.write_text(folder / "git.diff", diff)
    folder.mkdir(parents=True, exist_ok=True)
    if script:
        shutil.copyfile(script, folder / script.name)
    files.write_json(folder / _RECORD, record)
    if changed := earlier and _changes(earlier[-1], record):
        logger.warning(f"the code has changed since the last launch: {changed}")


def describe_launches(run: Path) -> str:
    """List a run's launches, and give the command that repeats it."""
    lines, records = [], _records(run)
    for number, (before, record) in enumerate(zip([None, *records], records, strict=False), 1):
        code = f"commit {record['commit'][:12]}" if record["commit"] else "no git commit"
        changed = before and _changes(before, record)
        lines += [
            f"\nlaunch {number}: {record['time'][:19]} on {record['host']}, {code}"
            + " with uncommitted changes" * record["has_diff"],
            f"  in {record['directory']}: {shlex.join(record['command'])}",
            *[f"  changed: {changed}"] * bool(changed),
        ]
    if records:
        lines.append(f"\nEach one's script, diff and packages are in {run / _LAUNCHES}.")
    if records and records[-1]["repeat"]:
        lines.append(f"To repeat the run:\n  {shlex.join(records[-1]['repeat'])}")
    return "\n".join(lines)


def _records(run: Path) -> list[dict[str, Any]]:
    return [files.read_json(path) for path in sorted(run.glob(f"{_LAUNCHES}/*/{_RECORD}"))]


def _changes(old: dict[str, Any], new: dict[str, Any]) -> str:
    changed = [name for name, one in new["code"].items() if old["code"].get(name, one) != one]
    changed += [
        f"{name} {old['packages'][name]} -> {version}"
        for name, version in new["packages"].items()
        if old["packages"].get(name, version) != version
    ]
    return files.count_and_name(changed) if changed else ""


def _script() -> Path | None:
    path = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    return path if path.is_file() else None


def _repeat_command(config: RunConfig, run: Path, processes: int) -> list[str] | None:
    module, script = getattr(sys.modules["__main__"], "__spec__", None), _script()
    if not script:
        return None
    words = ["python", *(["-m", module.name] if module else [str(script)])]
    words += ["-c", str(run / CONFIG_FILE), "--path", f"{run.absolute()}-again"]
    for key in config.code_keys:
        if code := attrgetter(key)(config):
            words += [f"--{key}", code]
    return words + ["-d", str(processes)] * (processes > 1)


@cache
def _git(*words: str) -> str:
    """Ask about the repository of the script or, in a notebook, of the working folder."""
    script = _script()
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "-C", str(script.parent if script else Path.cwd()), *words]
        return subprocess.check_output(
            command, stderr=subprocess.DEVNULL, timeout=30, errors="replace"
        )
    return ""


@cache
def _code_hashes() -> dict[str, str]:
    """Hash the source of each loaded module that is not Python's own, or an installed package's."""
    hashes, installed = {}, (sys.prefix, sys.base_prefix)
    for name, module in list(sys.modules.items()):
        path = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(path, str) and not path.startswith(installed) and "site-packages" not in path:
            with suppress(OSError):
                name = Path(path).name if name == "__main__" else name
                hashes[name] = hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]
    return hashes


@cache
def _packages() -> dict[str, str]:
    found = (package.metadata for package in importlib.metadata.distributions())
    return dict(sorted((one["Name"], one["Version"]) for one in found if one and "Name" in one))

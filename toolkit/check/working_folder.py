"""A launch's working folder, where a script finds the user's data and none of their checkpoints.

It is made of links to what lies in the real one and beside it. Writing to a link copies it first.
"""

import os
import re
import shutil
from itertools import islice
from pathlib import Path

from toolkit.check.trace import Plan
from toolkit.errors import require

_CHECKPOINT = re.compile(r"(checkpoint|ckpt)[^.]*$|\.(pt|pth|pth\.tar|bin|pkl|safetensors)$")


def holds_checkpoint(path: Path, looks_inside: bool = True) -> bool:
    """Tell by the names whether `path` is a checkpoint, or has one in its first 200 folders."""
    inside = (name for *_, files in islice(os.walk(path), 200 * looks_inside) for name in files)
    return any(map(_CHECKPOINT.search, [path.name, *inside]))


def make_working_folder(plan: Plan) -> None:
    shutil.rmtree(plan.mirrored(Path("/")), ignore_errors=True)
    plan.mirrored(Path.cwd()).mkdir(parents=True)
    for path in plan.visible:
        plan.mirrored(path).symlink_to(path)


def before_write(plan: Plan, path: Path, is_checkpoint: bool, removes: bool = False) -> None:
    """Copy any of the user's files that `path` is a link to. Refuse a checkpoint elsewhere."""
    path, scratch = Path(os.path.normpath(path.absolute())), plan.folder.parent
    problem = f"it would change {path}. Name its output by a relative path, or by {{dir}}"
    require(path.is_relative_to(scratch) or not is_checkpoint or ".cache" in path.parts, problem)
    parts = [*reversed(path.parents), *[path] * (not removes)]  # Removing a link harms nothing.
    for link in (part for part in parts if part.is_relative_to(scratch) and part.is_symlink()):
        if (real := link.resolve()).exists() and not real.is_relative_to(scratch):
            link.unlink()
            if real.is_dir():
                shutil.copytree(real, link, copy_function=os.symlink)
            else:
                shutil.copyfile(real, link)
    # The script may count on a folder that was left out for holding checkpoints.
    original = Path("/", *path.parent.parts[len(plan.mirrored(Path("/")).parts) :])
    if plan.mirrored(original) == path.parent and original.is_dir() and not path.parent.exists():
        path.parent.mkdir(parents=True)

"""A text file that lists images, one on each line. It may have millions, so no `Path` is made."""

# ruff: noqa: PTH110, PTH111, PTH113

import itertools
import os
from pathlib import Path

from toolkit import files
from toolkit.console import logger
from toolkit.data.images import IMAGE_SUFFIXES, warn_of_left_out
from toolkit.errors import require

_LINES_THAT_DECIDE = 100


def read_image_list(path: Path) -> tuple[str, list[str]]:
    """Return the folder that holds all the listed images, with its slash, and their names in it.

    A line is absolute, or relative to the list or to the working folder, whichever fits better.
    """
    lines = files.read_text(path).splitlines()
    for number, line in enumerate(lines):
        lines[number] = line.strip().rstrip(",;").strip("\"'")
    base = _base_of(path, lines)

    # The lines are overwritten as they are used, so that there is never a second list of strings.
    count, left_out, commented = 0, [], []
    for line in filter(None, lines):
        is_image = line.lower().endswith(IMAGE_SUFFIXES)
        if line.startswith("#") and not os.path.isfile(_locate(base, line)):
            commented += [line] * is_image
        elif is_image:
            lines[count], count = _locate(base, line), count + 1
        elif os.path.isfile(_locate(base, line)):
            left_out.append(line)
        else:  # Before the first image, it is a title or a header.
            require(not count, f"{path} should hold one image path per line, but has {line[:80]!r}")
    del lines[count:]
    require(lines, f"{path} lists no images; it should hold one path per line")

    if commented:
        logger.warning(f"left out of {path}, as comments: {files.count_and_name(commented)}")
    warn_of_left_out(path, left_out)

    shared = os.path.commonprefix([min(lines), max(lines)])  # noqa: RUF071
    root = shared[: shared.rfind("/") + 1]
    for number, file in enumerate(lines):
        lines[number] = file[len(root) :]
    return root, lines


def _locate(base: str, line: str) -> str:
    line = line.replace("\\", "/")
    with_home = os.path.expanduser(line) if line[0] == "~" and "\0" not in line else line
    return os.path.normpath(with_home if with_home[0] == "/" else f"{base}/{with_home}")


def _base_of(path: Path, lines: list[str]) -> str:
    images = (line for line in lines if line.lower().endswith(IMAGE_SUFFIXES))
    # Lines that may be comments have a say only if there are no others.
    plain = (line for line in lines if line.lower().endswith(IMAGE_SUFFIXES) and line[0] != "#")
    first = list(itertools.islice(plain, _LINES_THAT_DECIDE))
    first = first or list(itertools.islice(images, _LINES_THAT_DECIDE))
    bases = (str(folder).rstrip("/") for folder in (path.absolute().parent, Path.cwd()))
    return max(bases, key=lambda base: sum(os.path.exists(_locate(base, line)) for line in first))

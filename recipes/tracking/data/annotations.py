"""Text files with a box, or a flag, for each frame."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from recipes.tracking.geometry import boxes
from toolkit import UserError, files, require

MAX_BYTES = 64 << 20
NO_BOX = np.full(4, np.nan)
_THREE_NUMBERS = re.compile(r"(?:\d[,;\s]+[-.\d]+)[,;\s]+[-.\d]")
_COLUMN_NAMES = re.compile(r"\W*((x\w*|y\w*|w|h|width|height|left|top|right|bottom)\W*){4}")
_BOX_HEADER = re.compile(r"\W*(x\w*|left)\W+(y\w*|top)\W+w(idth)?\W+h(eight)?\W*")


def parse_box(text: str) -> np.ndarray:
    """`x, y, width, height`, or the axis-aligned box around a polygon's four corners.

    Commas, semicolons, tabs or spaces separate the numbers. Other text raises `ValueError`.
    """
    text = re.sub(r"[\"'\[\]()]", "", text).replace("−", "-").strip()
    parts = re.split(r"[;\s]+", text.strip(";"))
    has_decimal_commas = len(parts) > 2 and not any(re.search("^,|,$|,.*,", part) for part in parts)
    fields = parts if has_decimal_commas else re.split(r"[,;\s]+", text.strip(",; \t"))
    values = np.array([float(field.replace(",", ".")) for field in fields])
    if len(values) not in (4, 8):
        raise ValueError(text)
    if not np.isfinite(values).all():
        return NO_BOX
    return values if len(values) == 4 else boxes.enclosing(values.reshape(-1, 2))


def parse_box_flag(text: str) -> np.ndarray:
    """The value of `--box`."""
    try:
        return parse_box(text)
    except ValueError:
        raise UserError(f"--box must be four numbers, X,Y,W,H, not {text!r}") from None


def read_boxes(path: Path, frame_count: int) -> np.ndarray:
    """`[lines, 4]`. Blank lines stand for frames without a box only if that makes the count fit."""
    lines = files.read_text(path, MAX_BYTES).splitlines()
    rows: list[np.ndarray | None] = []
    for number, line in enumerate(lines, start=1):
        if not line.strip(",;\"' \t\x1a"):
            rows += [None] * bool(rows)
        elif not (line.lstrip().startswith("#") and _is_title(line)):
            try:
                rows.append(parse_box(line))
            except ValueError:
                if rows or not _is_title(line):
                    raise UserError(
                        f"{path}, line {number}: expected x,y,width,height or four x,y corners, "
                        f"not {line.strip()[:60]!r}"
                    ) from None
    filled = [row for row in rows if row is not None]
    while len(rows) > frame_count and rows[-1] is None:
        rows.pop()
    if len(filled) < len(rows) == frame_count and rows[-1] is not None:
        filled = [NO_BOX if row is None else row for row in rows]
    return np.array(filled).reshape(-1, 4)


def _is_title(line: str) -> bool:
    """Whether a line is a title or an `x,y,w,h` header, which can be skipped.

    A damaged box is not. Nor is a header that names corners, or the columns in another order.
    """
    line = line.lower()
    is_words = re.search(r"[^\W\d]", line) and not _THREE_NUMBERS.search(line)
    return bool(is_words and (not _COLUMN_NAMES.fullmatch(line) or _BOX_HEADER.fullmatch(line)))


def read_flags(path: Path, count: int) -> np.ndarray:
    """One number for each of `count` boxes, on one line or on many."""
    try:
        flags = np.array(re.findall(r"[^\s,;]+", files.read_text(path, MAX_BYTES)), float)
    except ValueError:
        raise UserError(f"{path} should hold only a number for each frame") from None
    require(len(flags) >= count, f"{path} has {len(flags)} flags for {count} boxes")
    return flags[:count]


def box_line(box: Iterable[float]) -> str:
    """A line of a result file, as the benchmarks read it."""
    return ",".join(f"{value:.3f}" for value in box) + "\n"

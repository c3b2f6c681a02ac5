"""The original project's CSV, with a row for each object in each frame."""

import csv
import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np

from recipes.tracking.data import annotations
from recipes.tracking.data.clips import Track
from recipes.tracking.data.frames import ImageSequence, folder_of, frame_size
from recipes.tracking.data.layouts import Annotated
from recipes.tracking.geometry import Size, crops
from toolkit import SkipSample, UserError, logger, require

MAX_BYTES = 8 << 30
_MAX_LINE, _MAX_TITLE_LINES = 1 << 16, 1000
_COLUMNS = ("track_id", "frame_index", "img_path", "bbox")
_PRESENCE = {1: True, "true": True, 0: False, "false": False}
_CHECKED_SHAPES = 20


@dataclass
class _Rows:
    """One track's rows, packed: TrackingNet has 14 million in all."""

    numbers: array = field(default_factory=lambda: array("d"))
    """Six for each row: its frame, its box and its presence."""
    images: bytearray = field(default_factory=bytearray)
    """Each row's image name, with a line break after it."""
    shape: Size | None = None

    def add(self, cells: dict[str, str]) -> None:
        presence, image = cells.get("presence", "1").lower(), cells["img_path"].replace("\\", "/")
        is_present = _PRESENCE[presence if presence.isalpha() else float(presence)]
        if not image or "\n" in image or "\0" in image:
            raise ValueError(image)
        if not self.images:
            self.shape = _parse_shape(cells.get("frame_shape", ""))
        self.numbers.extend((float(cells["frame_index"]), *_parse_box(cells["bbox"]), is_present))
        self.images += f"{image}\n".encode()

    @property
    def first_image(self) -> str:
        return self.images[: self.images.index(b"\n")].decode()


def read_csv(path: Path) -> Iterator[Annotated]:
    """The tracks in `path`. Its cells are parsed, never run."""
    tracks: dict[tuple[str, str], _Rows] = defaultdict(_Rows)
    for line, cells in _records(path):
        try:
            tracks[cells.get("sequence_id", ""), cells["track_id"]].add(cells)
        except (KeyError, ValueError):
            raise UserError(
                f"{path}, line {line}: expected a frame_index, an img_path, a bbox like "
                f"[x, y, w, h] and a presence of 0 or 1, not {','.join(cells.values())[:120]!r}"
            ) from None
    require(tracks, f"{path} has no rows")
    here = path.absolute().parent
    firsts = [rows.first_image for rows in tracks.values()]
    folder = folder_of(firsts, [here, here.parent, Path.cwd()], path)
    trusts_shapes = _shapes_are_true(list(tracks.values()), folder, path)
    for sequence, target in list(tracks):
        rows = tracks.pop((sequence, target))
        numbers, images = np.array(rows.numbers).reshape(-1, 6), rows.images.decode().split("\n")
        order = numbers[:, 0].argsort(kind="stable")
        frames = ImageSequence(folder, [images[index] for index in order])
        size = rows.shape if trusts_shapes and rows.shape else crops.size_of(frames[0])
        name, numbers = f"{sequence}-{target}".strip("-"), numbers[order]
        yield Track(name, sequence or name, size, numbers[:, 1:5], numbers[:, 5] == 0), frames


def _shapes_are_true(tracks: list[_Rows], folder: Path, table: Path) -> bool:
    """Check `frame_shape` on a few images, since some tools write the height first."""
    stated = [rows for rows in tracks if rows.shape]
    for rows in stated[:: len(stated) // _CHECKED_SHAPES + 1]:
        try:
            size = crops.size_of(ImageSequence(folder, [rows.first_image])[0])
        except SkipSample:
            continue
        if size != rows.shape:
            logger.warning(
                f"{table}: the frame_shape of {rows.first_image} is not its [width, height], "
                f"{list(size)}; reading an image of every track instead, which is slow"
            )
            return False
    return True


def _records(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row under the header: its line number, and its cells by column name."""
    require(path.stat().st_size <= MAX_BYTES, f"{path} is over the limit of {MAX_BYTES >> 30} GiB")
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = _lines(file, path)
            top = enumerate(islice(lines, _MAX_TITLE_LINES), start=1)
            headers = (item for item in top if re.search("img.?path", item[1], re.IGNORECASE))
            offset, header = next(headers, (0, ""))
            options: dict = {"delimiter": max(",;\t|", key=header.count), "skipinitialspace": True}
            titles = next(csv.reader([header], **options))
            names = [re.sub(r"\W+", "_", title.strip().lower()) for title in titles]
            missing = [name for name in _COLUMNS if name not in names]
            require(not missing, f"{path} needs a header with the columns {', '.join(missing)}")
            reader = csv.reader(lines, **options)
            for row in reader:
                cells = [cell.strip() for cell in row]
                if any(cells):
                    yield offset + reader.line_num, dict(zip(names, cells, strict=False))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except csv.Error as error:
        raise UserError(f"{path}, line {offset + reader.line_num}: {error}") from None


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    while line := file.readline(_MAX_LINE):
        if len(line) == _MAX_LINE:
            raise UserError(f"{path} has a line over the limit of {_MAX_LINE - 1:,} characters")
        yield line


def _parse_box(cell: str) -> Sequence[float] | np.ndarray:
    # The original's own spelling first, which is several times faster than the general parser.
    try:
        x, y, width, height = map(float, cell.strip("[]").split(", "))
        if math.isfinite(x + y + width + height):
            return x, y, width, height
    except ValueError:
        pass
    return annotations.parse_box(cell) if cell.strip("[]") else annotations.NO_BOX


def _parse_shape(cell: str) -> Size | None:
    try:
        return frame_size(*map(float, re.findall(r"[^\s,;\[\]()]+", cell)))
    except (TypeError, ValueError):
        return None

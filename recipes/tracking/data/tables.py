"""Annotations that come as one table: COCO's JSON, and the original project's CSV."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from recipes.tracking.data import annotations
from recipes.tracking.data.clips import Track
from recipes.tracking.data.frames import ImageSequence
from recipes.tracking.data.layouts import Annotated, Split
from recipes.tracking.geometry import crops
from toolkit import UserError, files, logger, require

_CSV_COLUMNS = ("track_id", "frame_index", "img_path", "bbox")
_PRESENCE = {1: True, "true": True, 0: False, "false": False}


def coco_file(root: Path, split: Split) -> Path | None:
    """The newest annotations of this split, if `root` is laid out as COCO is."""
    return max(root.glob(f"annotations/instances_{split}*.json"), default=None)


def read_coco(path: Path) -> Iterator[Annotated]:
    """Each object that is not a crowd, as a track of one frame."""
    content = files.read_json(path)
    try:
        images = {image["id"]: image for image in content["images"]}
        objects = [item for item in content["annotations"] if not int(item.get("iscrowd") or 0)]
        shown_in = [images[item["image_id"]] for item in objects]
        names = [str(image["file_name"]) for image in shown_in]
        sizes = [(int(image["width"]), int(image["height"])) for image in shown_in]
        rows = np.array([item["bbox"] or annotations.NO_BOX for item in objects], float)
        rows = rows.reshape(len(objects), 1, 4)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not in COCO's format: {error!r}") from None
    require(objects, f"{path} holds no boxes")
    beside = path.absolute().parent
    places = [beside.parent / path.stem.removeprefix("instances_"), beside / "images", beside]
    folder = _folder_of(names, [*places, beside.parent / "images"], path)
    for number, (name, size, row) in enumerate(zip(names, sizes, rows, strict=True)):
        track = Track(f"{name}#{number}", name, size, row, np.zeros(1, bool))
        yield track, ImageSequence(folder, [name])


class _Row(NamedTuple):
    frame: float
    image: str
    box: np.ndarray
    is_present: bool


def read_csv(path: Path) -> Iterator[Annotated]:
    """The original's format: a row for each object in each frame. Cells are parsed, never run."""
    tracks: dict[tuple[str, str], list[_Row]] = defaultdict(list)
    for line, cells in _records(path):
        try:
            tracks[cells.get("sequence_id", ""), cells["track_id"]].append(_parse_row(cells))
        except (KeyError, ValueError):
            raise UserError(
                f"{path}, line {line}: expected a frame_index, a bbox like [x, y, w, h] and a "
                f"presence of 0 or 1, not {','.join(cells.values())[:120]!r}"
            ) from None
    require(tracks, f"{path} has no rows")
    here = path.absolute().parent
    firsts = [rows[0].image for rows in tracks.values()]
    folder = _folder_of(firsts, [here, here.parent, Path.cwd()], path)
    for (sequence, target), rows in tracks.items():
        _, names, boxes, present = zip(*sorted(rows, key=lambda row: row.frame), strict=True)
        frames, name = ImageSequence(folder, names), f"{sequence}-{target}".strip("-")
        size = crops.size_of(next(iter(frames)))
        yield Track(name, sequence or name, size, np.array(boxes), ~np.array(present)), frames


def _records(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row under the header: its line number, and its cells by column name."""
    text = files.read_text(path)
    header = re.search(r"^.*img.?path.*$", text, re.IGNORECASE | re.MULTILINE)
    columns = header[0] if header else ""
    options: dict = {"delimiter": max(",;\t|", key=columns.count), "skipinitialspace": True}
    titles = next(csv.reader([columns], **options))
    names = [re.sub(r"\W+", "_", title.strip().lower()) for title in titles]
    missing = [name for name in _CSV_COLUMNS if name not in names]
    if missing or not header:
        raise UserError(f"{path} needs a header with the columns {', '.join(missing)}")
    offset = text.count("\n", 0, header.end())
    reader = csv.reader(io.StringIO(text[header.end() :]), **options)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield offset + reader.line_num, dict(zip(names, cells, strict=False))
    except csv.Error as error:
        raise UserError(f"{path}, line {offset + reader.line_num}: {error}") from None


def _parse_row(cells: dict[str, str]) -> _Row:
    box = annotations.parse_box(cells["bbox"]) if cells["bbox"].strip("[]") else annotations.NO_BOX
    presence = cells.get("presence", "1").lower()
    is_present = _PRESENCE[presence if presence.isalpha() else float(presence)]
    return _Row(float(cells["frame_index"]), cells["img_path"].replace("\\", "/"), box, is_present)


def _folder_of(names: list[str], candidates: list[Path], table: Path) -> Path:
    """The folder that a table's image names start from."""
    sample = names[:: max(len(names) // 100, 1)]
    folder = min(candidates, key=lambda base: sum(not (base / name).is_file() for name in sample))
    missing = [name for name in sample if not (folder / name).is_file()]
    require(len(missing) < len(sample), f"{table} names images that do not exist: {names[0]}")
    if missing:
        logger.warning(f"{table} names some images that do not exist, such as {missing[0]}")
    return folder

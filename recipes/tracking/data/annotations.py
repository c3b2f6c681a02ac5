"""Annotation files: a box or flag for each frame, the original project's CSV, and COCO's JSON."""

import csv
import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from recipes.tracking import boxes, crops
from recipes.tracking.boxes import Size
from recipes.tracking.data.clips import Annotated, Track
from recipes.tracking.data.frames import ImageSequence
from toolkit import SkipSample, UserError, files, logger, require

_MAX_TEXT_BYTES = 64 << 20
NO_BOX = np.full(4, np.nan)
_THREE_NUMBERS = re.compile(r"(?:\d[,;\s]+[-.\d]+)[,;\s]+[-.\d]")
_COLUMN_NAMES = re.compile(r"\W*((x\w*|y\w*|w|h|width|height|left|top|right|bottom)\W*){4}")
_BOX_HEADER = re.compile(r"\W*(x\w*|left)\W+(y\w*|top)\W+w(idth)?\W+h(eight)?\W*")
_MAX_CSV_GIB = 8
_MAX_LINE, _MAX_TITLE_LINES = 1 << 16, 1000
_COLUMNS = ("track_id", "frame_index", "img_path", "bbox")
_PRESENCE = {1: True, "true": True, 0: False, "false": False}
_CHECKED_SHAPES = 20
_MAX_FRAME_SIDE = 1 << 20


def parse_box(text: str) -> np.ndarray:
    """Parse `x, y, width, height`, or four corners as the axis-aligned box around them.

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
    """Parse the value of `--box`."""
    try:
        return parse_box(text)
    except ValueError:
        raise UserError(f"--box must be four numbers, X,Y,W,H, not {text!r}") from None


def read_boxes(path: Path, frame_count: int) -> np.ndarray:
    """Read `[lines, 4]` boxes. A blank line is a frame, unless every frame has a box without it."""
    lines = files.read_text(path, _MAX_TEXT_BYTES).splitlines()
    rows: list[np.ndarray | None] = []
    has_box = has_title = False
    for number, line in enumerate(lines, start=1):
        if not line.strip(",;\"' \t\x1a"):
            rows.append(None)
        elif not has_box and _is_title(line) and not _is_box(line):
            rows, has_title = [], True
        elif not (line.lstrip().startswith("#") and _is_title(line)):
            try:
                rows.append(parse_box(line))
            except ValueError:
                raise UserError(
                    f"{path}, line {number}: expected x,y,width,height or four x,y corners, "
                    f"not {line.strip()[:60]!r}"
                ) from None
            has_box = True
    boxed = [number for number, row in enumerate(rows) if row is not None]
    if len(boxed) == frame_count or not boxed or boxed[-1] == len(boxed) - 1:
        return np.array([rows[number] for number in boxed]).reshape(-1, 4)
    # Spare blank lines may follow the last frame or, after a title, precede the first.
    has_spacer = has_title and boxed[0] > 0 and len(rows) > frame_count
    if has_spacer and boxed[-1] == len(rows) - 1 and len(rows) - frame_count <= boxed[0]:
        rows = rows[-frame_count:]
    else:
        require(
            boxed[-1] < frame_count <= len(rows) and not has_spacer,
            f"{path} has {len(boxed)} boxes and {len(rows) - len(boxed)} blank lines for "
            f"{frame_count} frames, so it is unclear which box is whose. Give each frame one line",
        )
    return np.array([NO_BOX if row is None else row for row in rows[:frame_count]])


def _is_box(line: str) -> bool:
    try:
        parse_box(line)
    except ValueError:
        return False
    return True


def _is_title(line: str) -> bool:
    """Tell whether a line is a title or an `x,y,w,h` header, which can be skipped.

    A damaged box is not. Nor is a header that names corners, or the columns in another order.
    """
    line = line.lower()
    is_words = re.search(r"[^\W\d]", line) and not _THREE_NUMBERS.search(line)
    return bool(is_words and (not _COLUMN_NAMES.fullmatch(line) or _BOX_HEADER.fullmatch(line)))


def read_nfs_boxes(path: Path) -> np.ndarray:
    """Read NfS's lines, which begin with a track's number and two corners."""
    lines = files.read_text(path, _MAX_TEXT_BYTES).splitlines()
    try:
        corners = np.loadtxt(lines, usecols=(1, 2, 3, 4), ndmin=2)
    except ValueError:
        raise UserError(f"{path} should begin each line with: id left top right bottom") from None
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


def read_flags(path: Path, count: int) -> np.ndarray:
    """Read one number for each of `count` boxes, from one line or from many."""
    try:
        flags = np.array(re.findall(r"[^\s,;]+", files.read_text(path, _MAX_TEXT_BYTES)), float)
    except ValueError:
        raise UserError(f"{path} should hold only a number for each frame") from None
    require(len(flags) >= count, f"{path} has {len(flags)} flags for {count} boxes")
    return flags[:count]


def box_line(box: Iterable[float]) -> str:
    """Format a box as a line of a result file, as the benchmarks read it."""
    return ",".join(f"{value:.3f}" for value in box) + "\n"


@dataclass
class _Rows:
    """One track's rows, packed: TrackingNet has 14 million in all."""

    numbers: array = field(default_factory=lambda: array("d"))
    """Six numbers for each row: its frame, its box and its presence."""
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
        self.numbers.extend(
            (float(cells["frame_index"]), *_parse_box_cell(cells["bbox"]), is_present)
        )
        self.images += f"{image}\n".encode()

    @property
    def first_image(self) -> str:
        return self.images[: self.images.index(b"\n")].decode()


def read_csv(path: Path) -> Iterator[Annotated]:
    """Yield the tracks of a CSV that has a row for each object in each frame."""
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
    folder = _image_folder(firsts, [here, here.parent, Path.cwd()], path)
    trusts_shapes = _shapes_are_true(list(tracks.values()), folder, path)
    joined = _join_tracks({target: rows for (key, target), rows in tracks.items() if not key})
    for sequence, target in list(tracks):
        rows = tracks.pop((sequence, target))
        numbers, images = np.array(rows.numbers).reshape(-1, 6), rows.images.decode().split("\n")
        order = numbers[:, 0].argsort(kind="stable")
        frames = ImageSequence(folder, [images[index] for index in order])
        size = rows.shape if trusts_shapes and rows.shape else crops.size_of(frames[0])
        name, numbers = f"{sequence}-{target}".strip("-"), numbers[order]
        sequence = sequence or joined[target]
        yield Track(name, sequence, size, numbers[:, 1:5], numbers[:, 5] == 0), frames


def _join_tracks(tracks: dict[str, _Rows]) -> dict[str, str]:
    """Name the sequence of each track that has none, after one of the tracks in it.

    A sequence is a folder of images or, if there is only one, tracks that share an image.
    """
    folders = {name: rows.first_image.rpartition("/")[0] for name, rows in tracks.items()}
    has_folders = len(set(folders.values())) > 1
    sequences, first_with = DisjointSet(tracks), dict[str, str]()
    for name, rows in tracks.items():
        for place in [folders[name]] if has_folders else rows.images.decode().splitlines():
            sequences.merge(first_with.setdefault(place, name), name)
    return {name: sequences[name] for name in tracks}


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
    """Yield each row under the header as its line number and its cells by column name."""
    too_large = f"{path} is over the limit of {_MAX_CSV_GIB} GiB"
    require(path.stat().st_size <= _MAX_CSV_GIB << 30, too_large)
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


def _parse_box_cell(cell: str) -> Sequence[float] | np.ndarray:
    # The original's own spelling is tried first, as that is several times faster to parse.
    try:
        x, y, width, height = map(float, cell.strip("[]").split(", "))
        if math.isfinite(x + y + width + height):
            return x, y, width, height
    except ValueError:
        pass
    return parse_box(cell) if cell.strip("[]") else NO_BOX


def _parse_shape(cell: str) -> Size | None:
    try:
        return _frame_size(*map(float, re.findall(r"[^\s,;\[\]()]+", cell)))
    except (TypeError, ValueError):
        return None


def read_coco(path: Path) -> Iterator[Annotated]:
    """Yield each object that is not a crowd, as a track of one frame."""
    content = files.read_json(path)
    try:
        images = {image["id"]: image for image in content["images"]}
        objects = [item for item in content["annotations"] if not int(item.get("iscrowd") or 0)]
        shown_in = [images[item["image_id"]] for item in objects]
        names = [str(image["file_name"]) for image in shown_in]
        sizes = [_frame_size(image["width"], image["height"]) for image in shown_in]
        rows = np.array([item["bbox"] or NO_BOX for item in objects], float)
        rows = rows.reshape(len(objects), 1, 4)
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not in COCO's format: {error!r}") from None
    require(objects, f"{path} holds no boxes")
    beside, split = path.absolute().parent, path.stem.removeprefix("instances_")
    root = beside.parent
    places = [root / split, beside / "images", beside, root / "images", root / "images" / split]
    folder = _image_folder(names, places, path)
    for number, (name, size, row) in enumerate(zip(names, sizes, rows, strict=True)):
        track = Track(f"{name}#{number}", name, size, row, np.zeros(1, bool))
        yield track, ImageSequence(folder, [name])


def _image_folder(names: list[str], candidates: list[Path], table: Path) -> Path:
    """Return the one of `candidates` that the image names in the file `table` are relative to."""
    sample = names[:: max(len(names) // 100, 1)]
    absent = {base: [n for n in sample if not (base / n).is_file()] for base in candidates}
    folder = min(candidates, key=lambda base: len(absent[base]))
    missing = absent[folder]
    require(len(missing) < len(sample), f"{table} names images that do not exist: {names[0]}")
    if missing:
        logger.warning(f"{table} names some images that do not exist, such as {missing[0]}")
    return folder


def _frame_size(width: Any, height: Any) -> Size:
    """Convert a size that a table states. One that no image can have raises `ValueError`."""
    if not all(0 <= float(side) <= _MAX_FRAME_SIDE for side in (width, height)):
        raise ValueError(f"a frame of {width}×{height}")
    return int(width), int(height)

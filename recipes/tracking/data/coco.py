"""COCO's object annotations, as tracks of one frame."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from recipes.tracking.data import annotations
from recipes.tracking.data.clips import Track
from recipes.tracking.data.frames import ImageSequence, folder_of, frame_size
from recipes.tracking.data.layouts import Annotated, Split
from toolkit import UserError, files, require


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
        sizes = [frame_size(image["width"], image["height"]) for image in shown_in]
        rows = np.array([item["bbox"] or annotations.NO_BOX for item in objects], float)
        rows = rows.reshape(len(objects), 1, 4)
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not in COCO's format: {error!r}") from None
    require(objects, f"{path} holds no boxes")
    beside, split = path.absolute().parent, path.stem.removeprefix("instances_")
    root = beside.parent
    places = [root / split, beside / "images", beside, root / "images", root / "images" / split]
    folder = folder_of(names, places, path)
    for number, (name, size, row) in enumerate(zip(names, sizes, rows, strict=True)):
        track = Track(f"{name}#{number}", name, size, row, np.zeros(1, bool))
        yield track, ImageSequence(folder, [name])

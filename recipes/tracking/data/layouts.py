"""Finding annotated sequences in folders: the benchmarks' layouts, and users' own clips."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from recipes.tracking import crops
from recipes.tracking.data import annotations
from recipes.tracking.data.clips import Annotated, Track
from recipes.tracking.data.frames import Frames, ImageSequence, frames_in
from toolkit import files, logger, require

Split = Literal["train", "val"]

# OTB numbers the files of a sequence that has several targets.
_TRUTH = re.compile(r"ground_?truth(?:_rect)?(\.\d+)?\.txt", re.IGNORECASE)
_ANY_SPLIT = re.compile(r"train(_\d+)?|val|test", re.IGNORECASE)
_SPLIT_FOLDERS = {"train": ["train"], "val": ["val", "test"]}
_SPLIT_LISTS = {"train": "training_set.txt", "val": "testing_set.txt"}
_PURPOSES = {"train": "training", "val": "validation"}
_ABSENCE_FLAGS = ("absence.label", "full_occlusion.txt", "out_of_view.txt")


def find_sequences(root: Path, split: Split) -> Iterator[Annotated]:
    """Yield every annotated target under `root`, respecting a benchmark's own split and lists."""
    visited, zipped, other_split, found = set(), [], 0, False
    unreadable: list[str] = []
    walk = os.walk(root, onerror=lambda error: unreadable.append(error.filename), followlinks=True)
    for name, folders, names in walk:
        folder = Path(name)
        if folder.resolve() in visited:
            folders.clear()
            continue
        visited.add(folder.resolve())
        if truths := list(filter(None, map(_TRUTH.fullmatch, sorted(names)))):
            folders.clear()
            if _is_in_split(folder, root, split):
                found, frames = True, frames_in(folder)
                yield from _sequence(frames, folder, truths, _relative(folder, root), split)
            else:
                other_split += 1
        elif {"anno", "frames"} <= set(folders) and _has_frames(folder, folders):
            folders.clear()
            found = True
            yield from _trackingnet_chunk(folder, root, split)
        elif {"anno", "zips"} <= set(folders):
            folders.clear()
            zipped.append(folder)
        else:
            folders[:] = _folders_to_search(folder, folders, split)
            links = (folder / name for name in names if not Path(name).suffix)
            unreadable += (str(link) for link in links if not link.exists())
    if zipped:
        advice = (
            f"the frames of {files.count_and_name(list(map(str, zipped)))} TrackingNet chunks are "
            "still zipped. In each chunk, unzip every zips/NAME.zip into frames/NAME/"
        )
        require(found, advice)
        logger.warning(f"{advice}. They are left out")
    require(
        found or not other_split,
        f"{root} has no sequence for {_PURPOSES[split]}: its training_set.txt or testing_set.txt "
        f"puts all {other_split} in the other split",
    )
    if found and unreadable:
        left_out = files.count_and_name(unreadable)
        logger.warning(f"left out, as unreadable folders or links that lead nowhere: {left_out}")


def _is_in_split(sequence: Path, root: Path, split: Split) -> bool:
    """Look a sequence up in LaSOT's lists. With only one list, the rest is the other split."""
    other = "val" if split == "train" else "train"
    for folder in (above for above in sequence.parents if above.is_relative_to(root)):
        if ours := _listed(folder / _SPLIT_LISTS[split]):
            return sequence.name in ours
        if others := _listed(folder / _SPLIT_LISTS[other]):
            return sequence.name not in others
    return True


def _has_frames(chunk: Path, folders: list[str]) -> bool:
    return "zips" not in folders or any((chunk / "frames").iterdir())


def _relative(folder: Path, root: Path) -> str:
    return root.resolve().name if folder == root else folder.relative_to(root).as_posix()


def _listed(path: Path) -> set[str]:
    lines = files.read_text(path).splitlines() if path.is_file() else []
    return {line.strip() for line in lines} - {""}


def _folders_to_search(folder: Path, children: list[str], split: Split) -> list[str]:
    children = sorted(name for name in children if not name.startswith((".", "__MACOSX")))
    # A clip, or one of LaSOT's classes, may be called "train" too. So folders count as splits only
    # if they hold no ground truth themselves, and make up at least half of the sub-folders.
    splits = [name for name in children if _is_split(folder / name)]
    if splits and 2 * len(splits) >= len(children):
        for prefix in _SPLIT_FOLDERS[split]:
            if chosen := [name for name in splits if name.lower().startswith(prefix)]:
                return chosen
        logger.warning(
            f"{folder} has no {split} split; using {', '.join(splits)} for {_PURPOSES[split]}"
        )
    listed = _listed(folder / "list.txt")
    return [name for name in children if name in listed] or children


def _is_split(folder: Path) -> bool:
    is_named_so = bool(_ANY_SPLIT.fullmatch(folder.name))
    return is_named_so and not any(_TRUTH.fullmatch(path.name) for path in folder.iterdir())


def _sequence(
    frames: Frames, folder: Path, truths: list[re.Match], name: str, split: Split
) -> Iterator[Annotated]:
    for truth in truths:
        # OTB's Human4 has an empty file for a target that was withdrawn.
        if len(truths) == 1 or (folder / truth[0]).stat().st_size:
            yield _annotated(name + (truth[1] or ""), name, frames, folder / truth[0], split)


def _trackingnet_chunk(chunk: Path, root: Path, split: Split) -> Iterator[Annotated]:
    missing = []
    for truth in files.list_files(chunk / "anno", [".txt"]):
        folder, name = (chunk / part / Path(truth).stem for part in ("frames", ""))
        if folder.is_dir():
            sequence, frames = _relative(name, root), frames_in(folder)
            yield _annotated(sequence, sequence, frames, chunk / "anno" / truth, split)
        else:
            missing.append(folder)
    if missing:
        logger.warning(f"{len(missing)} sequences of {chunk} have no frames, such as {missing[0]}")


def _annotated(name: str, sequence: str, frames: Frames, truth: Path, split: Split) -> Annotated:
    """Pair a ground-truth file with its frames, reconciling their lengths."""
    boxes = annotations.read_boxes(truth, len(frames))
    require(len(boxes), f"{truth} holds no boxes")
    size = crops.size_of(frames[0])
    is_otb_david = (truth.parent.name, len(frames), len(boxes)) == ("David", 770, 471)
    if is_otb_david and isinstance(frames, ImageSequence):
        # Its annotations begin at the 300th frame.
        frames = ImageSequence(frames.path, frames.names[299:])
    count = min(len(boxes), len(frames))
    absent = _absent(truth.parent, count)
    if len(boxes) == 1 and split == "val":
        # A test set that is scored by a server gives the first box alone.
        boxes = np.vstack([boxes, np.tile(annotations.NO_BOX, (len(frames) - 1, 1))])
        count, absent = len(frames), np.zeros(len(frames), bool)
    elif len(boxes) != len(frames):
        logger.warning(
            f"{truth} has {len(boxes)} boxes for {len(frames)} frames; using the first {count}"
        )
    return Track(name, sequence, size, boxes[:count], absent), frames


def _absent(folder: Path, count: int) -> np.ndarray:
    """Return a mask of the frames that GOT-10k's or LaSOT's flags mark as hidden or out of view."""
    absent = np.zeros(count, bool)
    for name in _ABSENCE_FLAGS:
        if (folder / name).is_file():
            absent |= annotations.read_flags(folder / name, count) > 0
    # GOT-10k grades how much of the target is visible, from 0 (none) to 8.
    if (folder / "cover.label").is_file():
        absent |= annotations.read_flags(folder / "cover.label", count) == 0
    return absent

"""Finding annotated sequences in folders: the benchmarks' layouts, and users' own clips."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

import numpy as np

from recipes.tracking import crops
from recipes.tracking.data import annotations
from recipes.tracking.data.clips import Annotated, Track
from recipes.tracking.data.frames import Frames, ImageSequence, frames_in
from toolkit import files, logger, require
from toolkit.data import Part, parts_by_folder

# OTB numbers the files of a sequence that has several targets.
_TRUTH = re.compile(r"ground_?truth(?:_rect)?(\.\d+)?\.txt", re.IGNORECASE)
_ABSENCE_FLAGS = ("full_occlusion", "out_of_view")


def find_sequences(root: Path) -> dict[Part, list[Iterator[Annotated]]]:
    """Find the sequences under `root`, by split. Each is read only when it is iterated."""
    visited, zipped = set(), []
    found: dict[Path, Iterator[Annotated]] = {}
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
            found[folder] = _sequence(folder, truths, _relative(folder, root))
        elif ranges := [name for name in names if _is_tcolor_range(folder / name)]:
            folders.clear()
            found[folder] = _tcolor_sequence(folder / ranges[0], _relative(folder, root))
        elif nfs_truth := _nfs_truth(folder):
            folders.clear()
            found[folder] = _nfs_sequence(nfs_truth, _relative(folder, root))
        elif {"anno", "sequences"} <= set(folders):
            folders.clear()
            found[folder / "anno"] = _chunk(folder / "sequences", root)
        elif {"anno", "frames"} <= set(folders) and _has_frames(folder, folders):
            folders.clear()
            found[folder / "anno"] = _chunk(folder / "frames", root)
        elif {"anno", "zips"} <= set(folders):
            folders.clear()
            zipped.append(folder)
        else:
            folders[:] = _folders_to_search(folder, folders)
            links = (folder / name for name in names if not Path(name).suffix)
            unreadable += (str(link) for link in links if not link.exists())
    if zipped:
        advice = (
            f"the frames of {files.count_and_name(list(map(str, zipped)))} TrackingNet chunks are "
            "still zipped. In each chunk, unzip every zips/NAME.zip into frames/NAME/"
        )
        require(found, advice)
        logger.warning(f"{advice}. They are left out")
    if found and unreadable:
        left_out = files.count_and_name(unreadable)
        logger.warning(f"left out, as unreadable folders or links that lead nowhere: {left_out}")
    paths, parts = list(found), defaultdict(list)
    for part, indices in parts_by_folder([_relative(path, root) for path in paths]).items():
        for path in (paths[index] for index in indices):
            if listed := _listed_part(path, root, part):
                parts[listed].append(found[path])
    return parts


def _listed_part(sequence: Path, root: Path, default: Part) -> Part | None:
    """Look a sequence up in LaSOT's lists. With only one list, the rest is the other split."""
    for folder in (above for above in sequence.parents if above.is_relative_to(root)):
        training, test = (_listed(folder / f"{name}_set.txt") for name in ("training", "testing"))
        if sequence.name in test or (training and not test and sequence.name not in training):
            return "test"
        if training or test:
            return "train" if sequence.name in training or not training else None
    return default


def _has_frames(chunk: Path, folders: list[str]) -> bool:
    return "zips" not in folders or any((chunk / "frames").iterdir())


def _relative(folder: Path, root: Path) -> str:
    return root.resolve().name if folder == root else folder.relative_to(root).as_posix()


def _listed(path: Path) -> set[str]:
    lines = files.read_text(path).splitlines() if path.is_file() else []
    return {line.strip() for line in lines} - {""}


def _folders_to_search(folder: Path, children: list[str]) -> list[str]:
    children = sorted(name for name in children if not name.startswith((".", "__MACOSX")))
    listed = _listed(folder / "list.txt")
    return [name for name in children if name in listed] or children


def _sequence(folder: Path, truths: list[re.Match], name: str) -> Iterator[Annotated]:
    frames = frames_in(folder)
    for truth in truths:
        # OTB's Human4 has an empty file for a target that was withdrawn.
        if len(truths) == 1 or (folder / truth[0]).stat().st_size:
            yield _annotated(name + (truth[1] or ""), name, frames, folder / truth[0])


def _is_tcolor_range(path: Path) -> bool:
    name = path.name.removesuffix("_frames.txt")
    return name != path.name and path.with_name(f"{name}_gt.txt").is_file()


def _tcolor_sequence(range_file: Path, name: str) -> Iterator[Annotated]:
    """Read a sequence of TColor128, whose boxes are for a range of its numbered frames."""
    first, last = annotations.read_flags(range_file, 2).astype(int)
    every = frames_in(range_file.parent)
    stems = {Path(file).stem.lstrip("0"): file for file in getattr(every, "names", ())}
    wanted = list(takewhile(stems.__contains__, map(str, range(first, last + 1))))
    require(
        wanted and len(wanted) == last + 1 - first,
        f"{range_file} names frames {first} to {last}, and frame {first + len(wanted)} is missing",
    )
    truth = range_file.with_name(range_file.name.removesuffix("_frames.txt") + "_gt.txt")
    yield _annotated(name, name, ImageSequence(every.path, [stems[key] for key in wanted]), truth)


def _nfs_truth(folder: Path) -> Path | None:
    """Return the boxes of an NfS sequence at 30 frames a second, as papers use it, or else 240."""
    truths = (folder / rate / f"{folder.resolve().name}.txt" for rate in ("30", "240"))
    return next((path for path in truths if os.path.isfile(path)), None)  # noqa: PTH113


def _nfs_sequence(truth: Path, name: str) -> Iterator[Annotated]:
    frames, boxes = frames_in(truth.with_suffix("")), annotations.read_nfs_boxes(truth)
    # The file at 30 frames a second often has the boxes of all 240.
    boxes = boxes[:: 8 if abs(len(boxes) / len(frames) - 8) < 1 else 1]
    require(
        abs(len(boxes) - len(frames)) <= 1,
        f"{truth} has {len(boxes)} boxes for {len(frames)} frames",
    )
    boxes = boxes[: len(frames)]
    yield Track(name, name, crops.size_of(frames[0]), boxes, np.zeros(len(boxes), bool)), frames


def _chunk(sequences: Path, root: Path) -> Iterator[Annotated]:
    """Read AVisT or a chunk of TrackingNet, which keep their boxes apart, in `anno`."""
    chunk, missing = sequences.parent, []
    for truth in files.list_files(chunk / "anno", [".txt"]):
        folder, name = sequences / Path(truth).stem, chunk / Path(truth).stem
        if folder.is_dir():
            sequence, frames = _relative(name, root), frames_in(folder)
            yield _annotated(sequence, sequence, frames, chunk / "anno" / truth)
        else:
            missing.append(folder)
    if missing:
        logger.warning(f"{len(missing)} sequences of {chunk} have no frames, such as {missing[0]}")


def _annotated(name: str, sequence: str, frames: Frames, truth: Path) -> Annotated:
    """Pair a ground-truth file with its frames, reconciling their lengths."""
    boxes = annotations.read_boxes(truth, len(frames))
    require(len(boxes), f"{truth} holds no boxes")
    size = crops.size_of(frames[0])
    is_otb_david = (truth.parent.name, len(frames), len(boxes)) == ("David", 770, 471)
    if is_otb_david and isinstance(frames, ImageSequence):
        # Its annotations begin at the 300th frame.
        frames = ImageSequence(frames.path, frames.names[299:])
    count = min(len(boxes), len(frames))
    absent = _absent(truth, count)
    if len(boxes) == 1:
        # A test set that is scored by a server gives the first box alone.
        boxes = np.vstack([boxes, np.tile(annotations.NO_BOX, (len(frames) - 1, 1))])
        count, absent = len(frames), np.zeros(len(frames), bool)
    elif len(boxes) != len(frames):
        require(
            len(boxes) < len(frames) or _is_from_the_start(frames),
            f"{truth} has {len(boxes)} boxes for {len(frames)} frames, whose numbers show that "
            "some are missing. Restore them, or delete their lines",
        )
        logger.warning(
            f"{truth} has {len(boxes)} boxes for {len(frames)} frames; using the first {count}"
        )
    return Track(name, sequence, size, boxes[:count], absent), frames


def _is_from_the_start(frames: Frames) -> bool:
    """Tell whether any frames that are lost were the last ones, so that no box has shifted."""
    last = frames.names[-1].rpartition(".")[0] if isinstance(frames, ImageSequence) else ""
    return all(int(number) <= len(frames) for number in re.findall(r"[0-9]+", last)[-1:])


def _absent(truth: Path, count: int) -> np.ndarray:
    """Return a mask of the frames that a benchmark's flags mark as hidden or out of view."""
    folder, absent = truth.parent, np.zeros(count, bool)
    lasot = [folder / f"{flag}.txt" for flag in _ABSENCE_FLAGS]
    avist = [folder.parent / flag / f"{truth.stem}_{flag}.txt" for flag in _ABSENCE_FLAGS]
    for path in (folder / "absence.label", *lasot, *avist):
        if path.is_file():
            absent |= annotations.read_flags(path, count) > 0
    # GOT-10k grades how much of the target is visible, from 0 (none) to 8.
    if (folder / "cover.label").is_file():
        absent |= annotations.read_flags(folder / "cover.label", count) == 0
    return absent

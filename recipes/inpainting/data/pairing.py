"""Which photo goes with which mask, and where its result is written."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from recipes.inpainting.data.image_files import FORMATS, check_format
from toolkit import files, logger, require
from toolkit.data import IMAGE_SUFFIXES

_LAMA_MASK = re.compile(r"(.+)_mask[^/]*", re.IGNORECASE)
_LISTED = 20


@dataclass(frozen=True)
class Job:
    image: Path
    mask: Path
    out: Path


def plan_jobs(image: Path, mask: Path, out: Path) -> list[Job]:
    """One file each; a folder of photos under one mask; or two folders, which may be the same."""
    for path in (image, mask):
        require(path.exists(), f"{path} does not exist")
    if image.is_file() and mask.is_file():
        is_folder = out.is_dir() or not out.suffix
        jobs = [Job(image, mask, out / f"{image.stem}.png" if is_folder else out)]
        check_format(jobs[0].out)
    else:
        require(
            not out.is_file() and out.suffix.lower() not in FORMATS,
            f"with a folder as input, -o {out} must be a folder too",
        )
        jobs = _pair_folders(image, mask, out)
    inputs = {path.resolve() for job in jobs for path in (job.image, job.mask)}
    uses = Counter(job.out for job in jobs)
    for job in jobs:
        require(
            job.out.resolve() not in inputs, f"{job.out} is one of the inputs; choose another -o"
        )
        require(
            uses[job.out] == 1,
            f"{job.image} and a file of the same stem would both be written to {job.out}",
        )
    return jobs


def _images(path: Path, out: Path) -> dict[str, Path]:
    if path.is_file():
        return {path.name: path}
    # An output folder inside the input folder holds earlier results, not more inputs.
    results = out.resolve() if out.resolve() != path.resolve() else None
    names = files.list_files(path, IMAGE_SUFFIXES)
    found = {
        name: path / name
        for name in names
        if results not in (path.resolve() / name).parents or results in path.resolve().parents
    }
    require(found, f"the folder {path} holds no images")
    return found


def _stem(name: str) -> str:
    return str(PurePosixPath(name).with_suffix(""))


def _pair_folders(image: Path, mask: Path, out: Path) -> list[Job]:
    photos, masks = _images(image, out), _images(mask, out)
    if mask.is_file():
        others = (name for name, path in photos.items() if not path.samefile(mask))
        return [Job(photos[name], mask, out / f"{_stem(name)}.png") for name in others]
    if mask.samefile(image if image.is_dir() else image.parent):
        masks = {name: path for name, path in masks.items() if _LAMA_MASK.fullmatch(name)}
        photos = {name: path for name, path in photos.items() if name not in masks}

    by_stem = defaultdict(list)
    for name in photos:
        by_stem[_stem(name).casefold()].append(name)
    masks_of = defaultdict(list)
    for name in masks:
        stem = _stem(name).casefold()
        lama = _LAMA_MASK.fullmatch(stem)
        for photo in by_stem.get(stem) or by_stem.get(lama[1] if lama else "") or ():
            masks_of[photo].append(name)

    used = {name for names in masks_of.values() for name in names}
    _list_unmatched("photos without a mask", [name for name in photos if name not in masks_of])
    if image.is_dir():
        _list_unmatched("masks without a photo", [name for name in masks if name not in used])
    require(masks_of, f"no mask in {mask} goes with a photo in {image}: name it NAME or NAME_mask*")
    # A photo with several masks gives several results, named after them.
    return [
        Job(photos[photo], masks[name], out / f"{_stem(photo if len(names) == 1 else name)}.png")
        for photo, names in sorted(masks_of.items())
        for name in names
    ]


def _list_unmatched(what: str, names: list[str]) -> None:
    if names:
        more = f", and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
        logger.warning(f"{what}: {', '.join(names[:_LISTED])}{more}")

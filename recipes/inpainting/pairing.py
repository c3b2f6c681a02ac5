"""Pairing photos with masks, and choosing where each result is written."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from recipes.inpainting.writing import FORMATS, format_of, result_suffix
from toolkit import files, logger, require
from toolkit.data import list_images

_LAMA_MASK = re.compile(r"(.+)_mask[^/]*", re.IGNORECASE)
_LISTED = 20


@dataclass(frozen=True)
class Job:
    image: Path
    mask: Path
    out: Path
    structure_out: Path | None = None


def plan_jobs(
    image: str | Path,
    mask: str | Path,
    out: str | Path,
    format: str | None = None,
    overwrite: bool = False,
    skip_existing: bool = False,
    structure_out: str | Path | None = None,
) -> list[Job]:
    """Plan the work for two files, a folder of photos and one mask, or two folders."""
    image, mask, out = map(files.user_path, (image, mask, out))
    for path in (image, mask):
        require(path.exists(), f"{path} does not exist")
    suffix = result_suffix(format, image)
    if image.is_file() and mask.is_file():
        is_named = bool(out.suffix) and not out.is_dir()
        jobs = [Job(image, mask, out if is_named else out / f"{image.stem}{suffix}")]
        require(
            format_of(jobs[0].out) == FORMATS[suffix.lower()] or not format,
            f"-o {out} and --format {format} ask for different formats",
        )
    else:
        require(
            not out.is_file() and out.suffix.lower() not in FORMATS,
            f"with a folder as input, -o {out} must be a folder too",
        )
        jobs = [
            Job(photo, its_mask, out / f"{_stem(name)}{result_suffix(format, photo)}")
            for photo, its_mask, name in _pair_folders(image, mask, out)
        ]
    if structure_out:
        jobs = [_with_structure(job, out, files.user_path(structure_out)) for job in jobs]
    _check_targets(jobs)
    if skip_existing:
        missing = [job for job in jobs if not job.out.is_file() or job.out.samefile(job.image)]
        if skipped := len(jobs) - len(missing):
            logger.info(f"skipping {skipped} of {len(jobs)}, whose results are there already")
        jobs = missing
    for job in jobs:
        for path in filter(None, (job.out, job.structure_out)):
            files.require_replaceable(path, overwrite)
    return jobs


def _with_structure(job: Job, out: Path, target: Path) -> Job:
    """Name the picture of a job's structure: the file `target`, or as the result in that folder."""
    if target.is_dir() or not target.suffix:
        name = job.out.name if job.out == out else job.out.relative_to(out)
        target = (target / name).with_suffix(".png")
    format_of(target)
    return replace(job, structure_out=target)


def _check_targets(jobs: list[Job]) -> None:
    """Refuse jobs that would spoil each other's input or result."""
    uses = Counter(
        path
        for job in jobs
        for path in {job.image.resolve(), job.mask.resolve(), job.out.resolve()}
    )
    for job in jobs:
        require(
            uses[job.out.resolve()] == 1,
            f"the result of {job.image} would be {job.out}, which is also another photo's input or "
            "result; rename one, or choose another -o",
        )
    for path in filter(None, (job.structure_out for job in jobs)):
        uses[path.resolve()] += 1
        require(
            uses[path.resolve()] == 1,
            f"{path} would serve two purposes; give --structure_out a folder of its own",
        )


def _images(path: Path, out: Path) -> dict[str, Path]:
    if path.is_file():
        return {path.name: path}
    # An output folder inside the input folder holds earlier results, not more inputs.
    results = out.resolve() if out.resolve() != path.resolve() else None
    names = list_images(path)
    found = {
        name: path / name
        for name in names
        if results not in (path.resolve() / name).parents or results in path.resolve().parents
    }
    require(found, f"the folder {path} holds no images")
    return found


def _stem(name: str) -> str:
    return str(PurePosixPath(name).with_suffix(""))


def _pair_folders(image: Path, mask: Path, out: Path) -> list[tuple[Path, Path, str]]:
    """Return each photo, its mask, and the name that their result takes."""
    photos, masks = _images(image, out), _images(mask, out)
    if mask.is_file():
        others = (name for name, path in photos.items() if not path.samefile(mask))
        return [(photos[name], mask, name) for name in others]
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
        (photos[photo], masks[name], photo if len(names) == 1 else name)
        for photo, names in sorted(masks_of.items())
        for name in names
    ]


def _list_unmatched(what: str, names: list[str]) -> None:
    if names:
        more = f", and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
        logger.warning(f"{what}: {', '.join(names[:_LISTED])}{more}")

"""Where labelled cases come from: a Decathlon or nnU-Net folder, two folders, or phantoms."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

import nibabel
import numpy as np

from recipes.volumes.data.scans import (
    MAX_LABEL,
    Scan,
    is_nifti,
    list_scans,
    split_modality,
    stem,
    stored_files,
)
from toolkit import UserError, files, logger, require
from toolkit.data import Part, part_of, parts_by_folder, rng_for

_MANIFEST = "dataset.json"
_IMAGE_WORDS = ("images", "image", "img", "scans", "volumes", "volume")
_LABEL_WORDS = ("labels", "label", "masks", "mask", "segmentations", "segmentation", "seg")
_ENDINGS: dict[Part, tuple[str, ...]] = {"train": ("tr", ""), "val": ("val",), "test": ("ts",)}
_PHANTOMS, _TRAINING_PHANTOMS = 30, 24


@dataclass(frozen=True)
class Pair:
    """The paths of one case's scan and label map."""

    image: Path
    label: Path
    modalities: tuple[Path, ...] = ()
    """The files of any channels after the first."""

    @property
    def name(self) -> str:
        return split_modality(self.image)[0] if self.modalities else stem(self.image)

    @property
    def files(self) -> list[Path]:
        scans = (self.image, *self.modalities, self.label)
        return [path for scan in scans for path in stored_files(scan)]

    def open_scan(self) -> Scan:
        return Scan.open(self.image, *self.modalities)


@dataclass(frozen=True)
class Source:
    """The cases that `--data`, `--val_data` or `--test_data` names."""

    parts: dict[Part, list[Pair]]
    labels: dict[str, int] = field(default_factory=dict)
    """The structures' names and values, if the source states them."""
    regions: dict[str, tuple[int, ...]] = field(default_factory=dict)


def open_source(source: str) -> Source:
    """Open a `dataset.json` or its folder, a folder of two folders, or `IMAGES,LABELS`."""
    path = files.user_path(source).absolute()
    if not path.exists() and source.count(",") == 1:
        folders = (files.user_path(part.strip()) for part in source.split(","))
        return Source(_by_folder(_pair_up(*folders)))
    files.require_no_dangling_link(path)
    require(path.exists(), f"{source} does not exist")
    if path.is_file():
        refusal = f"{source} is one file; name a folder of labelled scans, or its {_MANIFEST}"
        require(path.suffix.lower() == ".json", refusal)
        return _from_manifest(path)
    if manifest := _children(path).get(_MANIFEST):
        return _from_manifest(manifest)
    parts = _pair_subfolders(path)
    for child in [] if parts else sorted(filter(Path.is_dir, path.iterdir())):
        if (part := part_of(child.name)) and (pairs := _pair_subfolders(child).get("train")):
            parts.setdefault(part, []).extend(pairs)
    refusal = f"{source} holds neither a {_MANIFEST} nor the folders images and labels"
    require(parts, f"{refusal}. Name two folders as IMAGES,LABELS")
    return Source(parts)


def relative_names(pairs: Sequence[Pair]) -> list[str]:
    """Name cases by their paths in the folder that holds them all."""
    root = Path(os.path.commonpath([pair.image.parent for pair in pairs] or [Path()]))
    return [(pair.image.parent.relative_to(root) / pair.name).as_posix() for pair in pairs]


def _by_folder(pairs: list[Pair]) -> dict[Part, list[Pair]]:
    parts = parts_by_folder(relative_names(pairs)).items()
    return {part: [pairs[index] for index in indices] for part, indices in parts}


def _children(folder: Path) -> dict[str, Path]:
    return {child.name.lower(): child for child in folder.iterdir()}


def _pair_subfolders(folder: Path) -> dict[Part, list[Pair]]:
    """Pair `images/` with `labels/`, `imagesTs/` with `labelsTs/` and so on, where both exist."""
    children, parts = _children(folder), dict[Part, list[Pair]]()
    for part, endings in _ENDINGS.items():
        images, labels = (
            [children[word + end] for word in words for end in endings if word + end in children]
            for words in (_IMAGE_WORDS, _LABEL_WORDS)
        )
        if images and labels and (part == "train" or any(labels[0].iterdir())):
            pairs = _pair_up(images[0], labels[0])
            parts |= _by_folder(pairs) if part == "train" else {part: pairs}
    return parts


def _from_manifest(path: Path) -> Source:
    content = files.read_json(path)
    require(isinstance(content, dict), f"{path} must hold an object with a `training` list")
    manifest = _lowered(content)
    # The Decathlon's own test list has no labels.
    tests = manifest["test"] if isinstance(manifest.get("test"), list) else []
    tests = [entry for entry in tests if isinstance(entry, dict) and _lowered(entry).get("label")]
    parts: dict[Part, list[Pair]] = {
        "train": _pairs(path, "training", manifest.get("training") or []),
        "val": _pairs(path, "validation", manifest.get("validation") or []),
        "test": _pairs(path, "test", tests),
    }
    is_nnunet = bool(manifest.keys() & {"channel_names", "file_ending"})
    if is_nnunet and not any(parts.values()):
        parts = _nnunet_parts(path, manifest)
    parts = {part: pairs for part, pairs in parts.items() if pairs}
    require(parts, f"{path} lists no labelled cases under `training`")
    return Source(parts, *_structures(path, manifest.get("labels") or {}, is_nnunet))


def _nnunet_parts(path: Path, manifest: dict[str, Any]) -> dict[Part, list[Pair]]:
    """List nnU-Net v2's cases: those under `dataset`, or else in `imagesTr` and `labelsTr`."""
    listed, stated, channels = map(manifest.get, ("dataset", "labels", "channel_names"))
    require(
        not (isinstance(stated, dict) and "ignore" in stated),
        f"{path} has an `ignore` label, and partly labelled scans are not supported",
    )
    parts: dict[Part, list[Pair]]
    if listed and isinstance(listed, dict):
        parts = {"train": _pairs(path, "dataset", list(listed.values()))}
    else:
        parts = _pair_subfolders(path.parent)
        require(parts, f"{path} needs imagesTr and labelsTr beside it")
    count = len(channels) if isinstance(channels, dict | list) else 0
    for pair in (pair for pairs in parts.values() for pair in pairs):
        require(
            count in (0, 1 + len(pair.modalities)),
            f"{path} names {count} channel(s), but the case {pair.name} has "
            f"{1 + len(pair.modalities)} file(s) in {pair.image.parent}",
        )
    return parts


def _lowered(mapping: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in mapping.items()}


def _pairs(path: Path, key: str, entries: Any) -> list[Pair]:
    """Parse the `entries` that the manifest at `path` has under `key`."""
    require(isinstance(entries, list), f"{path}: `{key}` must be a list")
    pairs = []
    for entry in entries:
        fields = _lowered(entry) if isinstance(entry, dict) else {}
        images = fields.get("image") or fields.get("images") or ""
        names = [fields.get("label", ""), *(images if isinstance(images, list) else [images])]
        require(
            all(name and isinstance(name, str) for name in names),
            f"{path}: each entry of `{key}` needs an `image` and one `label` path, unlike {entry}",
        )
        paths = (path.parent / PureWindowsPath(name.strip()).as_posix() for name in names)
        label, image, *modalities = paths
        pairs.append(Pair(image, label, tuple(modalities)))
    return list(dict.fromkeys(pairs))


def _structures(
    path: Path, stated: Any, is_nnunet: bool
) -> tuple[dict[str, int], dict[str, tuple[int, ...]]]:
    """Parse a manifest's `labels` into labels and regions.

    The Decathlon's JSON maps values to names. nnU-Net's maps names to values, or to lists of them,
    and one such list makes every name a region.
    """
    require(isinstance(stated, dict), f"{path}: `labels` must map label values to names")
    structures: dict[str, tuple[int, ...]] = {}
    # A name may be a number too, so the direction is decided for all the entries at once.
    quoted = [right.strip() for right in stated.values() if isinstance(right, str)]
    has_words = not all(map(str.isdecimal, quoted))
    are_all_quoted = len(quoted) == len(stated) and not is_nnunet
    is_by_value = all(left.strip().isdecimal() for left in stated) and (has_words or are_all_quoted)
    for left, right in stated.items():
        value, name = (left, str(right).strip()) if is_by_value else (right, left.strip())
        items = value if isinstance(value, list) else [value]
        texts = [str(item).strip().removesuffix(".0") for item in items]
        require(
            all(re.fullmatch(r"\d{1,9}", text) and int(text) <= MAX_LABEL for text in texts),
            f"{path}: `labels` must map whole numbers to names, unlike {left!r}: {right!r}",
        )
        if values := tuple(sorted({int(text) for text in texts} - {0})):
            structures[f"{name}_{texts[0]}" if name in structures else name] = values
    labels = {name: values[0] for name, values in structures.items() if len(values) == 1}
    has_regions = len(labels) < len(structures)
    unnamed = set().union(*structures.values()) - set(labels.values())
    labels |= {f"label_{value}": value for value in unnamed}
    return dict(sorted(labels.items(), key=lambda item: item[1])), structures if has_regions else {}


def _pair_up(images: Path, labels: Path) -> list[Pair]:
    """Pair the scans of two folders by name, and refuse any that has no partner."""
    image_paths = _scans_in(images)
    maps = _by_case(labels, ((stem(path), [path]) for path in _scans_in(labels)))
    scans = _by_case(images, ((stem(path), [path]) for path in image_paths))
    # `img_0001` may be a case's number, so it is a modality only if the names do not pair without.
    are_numbered = all(split_modality(path)[1] is not None for path in image_paths)
    if are_numbered and scans.keys() != maps.keys():
        groups = defaultdict(list)
        for path in sorted(image_paths, key=lambda path: (path.parent, stem(path))):
            groups[path.parent, split_modality(path)[0]].append(path)
        grouped = _by_case(images, ((case, paths) for (_, case), paths in groups.items()))
        scans = grouped if grouped.keys() & maps.keys() else scans
    for cases, partners, folder in ((scans, maps, labels), (maps, scans, images)):
        if alone := [paths[0] for case, paths in cases.items() if case not in partners]:
            more = f", nor have {len(alone) - 1} others" if len(alone) > 1 else ""
            raise UserError(f"{alone[0]} has no partner of the same name in {folder}{more}")
    for paths in scans.values():
        channels = [split_modality(path)[1] for path in paths]
        require(
            len(paths) == 1 or channels == list(range(len(paths))),
            f"the modalities of {paths[0]} must count up from _0000, but they are {channels}",
        )
    return [Pair(paths[0], maps[case][0], tuple(paths[1:])) for case, paths in scans.items()]


def _scans_in(folder: Path) -> list[Path]:
    """List a folder's scans. Beside NIfTI files, others are left out as their likely sources."""
    files.require_no_dangling_link(folder)
    require(folder.is_dir(), f"the folder {folder} does not exist")
    scans = list_scans(folder.absolute())
    require(scans, f"the folder {folder} holds no NIfTI, NRRD, MetaImage or DICOM files")
    niftis = [path for path in scans if is_nifti(path)]
    if niftis and (others := [path.name for path in scans if not is_nifti(path)]):
        logger.warning(f"left out of {folder}, beside NIfTI files: {files.count_and_name(others)}")
    return niftis or scans


def _by_case(folder: Path, named: Iterable[tuple[str, list[Path]]]) -> dict[tuple, list[Path]]:
    """Key each scan's files by the words of its name, apart from `img`, `label` and the like."""
    found: dict[tuple, list[Path]] = {}
    for name, paths in named:
        subfolders = paths[0].relative_to(folder.absolute()).parent
        # nnU-Net ends a first modality's name with _0000.
        text = f"{subfolders}/{re.sub(r'(?<=[0-9])_0000$', '', name)}"
        words = re.findall(r"\d+|[^\W\d_]+", text.lower())
        case = tuple(word for word in words if word not in (*_IMAGE_WORDS, *_LABEL_WORDS))
        first = found.setdefault(case, paths)
        require(first is paths, f"{first[0]} and {paths[0]} name the same case")
    return found


def phantom(number: int) -> tuple[np.ndarray, np.ndarray]:
    """Generate an image and its labels: a bright organ with a dark lesion, among look-alikes."""
    rng = rng_for(0, "phantom", number)
    shape = rng.integers(30, 45, 3)
    points = np.moveaxis(np.indices(shape.tolist()), 0, -1)

    def ellipsoid(centre: np.ndarray, radii: np.ndarray | float) -> np.ndarray:
        return np.linalg.norm((points - centre) / radii, axis=-1) < 1

    centre, radii = shape * rng.uniform(0.35, 0.65, 3), rng.uniform(8, 12, 3)
    organ = ellipsoid(centre, radii)
    lesion = organ & ellipsoid(centre + radii * rng.uniform(-0.3, 0.3, 3), rng.uniform(3, 5, 3))
    image = 1 + 0.01 * (points - centre) @ rng.normal(size=3)
    for brightness in rng.choice([0.3, 2.0], 6):
        image[ellipsoid(shape * rng.random(3), rng.uniform(2, 3.5))] = brightness
    image[organ], image[lesion] = 2.0, 0.3
    image = (image + rng.normal(0, 0.3, shape)) * rng.uniform(50, 500)
    return image.astype(np.float32), organ.astype(np.uint8) + lesion


def phantom_folder(cache: Path) -> Path:
    """Return the demo's Decathlon folder of phantoms, and write it on first use."""
    folder = cache / "segmentation" / "phantoms"
    if (folder / _MANIFEST).is_file():
        return folder
    entries = []
    for number in range(_PHANTOMS):
        entry = {role: f"{role}s/phantom_{number:02d}.nii" for role in ("image", "label")}
        for name, voxels in zip(entry.values(), phantom(number), strict=True):
            with files.atomic(folder / name, durable=False) as partial:
                nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), partial.absolute())
        entries.append(entry)
    manifest = {
        "labels": {"0": "background", "1": "organ", "2": "lesion"},
        "training": entries[:_TRAINING_PHANTOMS],
        "validation": entries[_TRAINING_PHANTOMS:],
    }
    files.write_json(folder / _MANIFEST, manifest)
    return folder

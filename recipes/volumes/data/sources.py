"""Finding the labelled cases in a Decathlon or nnU-Net folder, or in two folders."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

from recipes.volumes.data import nifti
from recipes.volumes.data.folders import group_modalities, list_scans, split_modality, stored_files
from toolkit import UserError, files, logger, require

_MANIFEST = "dataset.json"
_IMAGE_WORDS = ("images", "image", "img", "scans", "volumes", "volume")
_LABEL_WORDS = ("labels", "label", "masks", "mask", "segmentations", "segmentation", "seg")


@dataclass(frozen=True)
class Pair:
    """The paths of one case's scan and label map."""

    image: Path
    label: Path
    modalities: tuple[Path, ...] = ()
    """The files of any channels after the first."""

    @property
    def name(self) -> str:
        return split_modality(self.image)[0] if self.modalities else nifti.stem(self.image)

    @property
    def files(self) -> list[Path]:
        scans = (self.image, *self.modalities, self.label)
        return [path for scan in scans for path in stored_files(scan)]

    def open_scan(self) -> nifti.Scan:
        return nifti.Scan.open(self.image, *self.modalities)


@dataclass(frozen=True)
class Source:
    """The cases that `--data` or `--val_data` names."""

    training: list[Pair]
    validation: list[Pair] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    """The structures' names and values, if the source states them."""
    regions: dict[str, tuple[int, ...]] = field(default_factory=dict)


def open_source(source: str) -> Source:
    """A folder with a `dataset.json` or that file, a folder of two folders, or `IMAGES,LABELS`."""
    path = files.user_path(source).absolute()
    if not path.exists() and source.count(",") == 1:
        return Source(_pair_up(*(files.user_path(part.strip()) for part in source.split(","))))
    files.require_no_dangling_link(path)
    require(path.exists(), f"{source} does not exist")
    if path.is_file():
        require(
            path.suffix.lower() == ".json",
            f"{source} is one file; name a folder of labelled scans, or its {_MANIFEST}",
        )
        return _from_manifest(path)
    if manifest := _children(path).get(_MANIFEST):
        return _from_manifest(manifest)
    refusal = f"{source} holds neither a {_MANIFEST} nor the folders images and labels"
    return Source(_pair_subfolders(path, f"{refusal}. Name two folders as IMAGES,LABELS"))


def _children(folder: Path) -> dict[str, Path]:
    return {child.name.lower(): child for child in folder.iterdir()}


def _pair_subfolders(folder: Path, refusal: str) -> list[Pair]:
    children = _children(folder)
    images, labels = (
        [children[word + end] for word in words for end in ("tr", "") if word + end in children]
        for words in (_IMAGE_WORDS, _LABEL_WORDS)
    )
    require(images and labels, refusal)
    return _pair_up(images[0], labels[0])


def _from_manifest(path: Path) -> Source:
    content = files.read_json(path)
    require(isinstance(content, dict), f"{path} must hold an object with a `training` list")
    manifest = _lowered(content)
    training, validation = (
        _pairs(path, key, manifest.get(key) or []) for key in ("training", "validation")
    )
    if not (training or validation) and manifest.keys() & {"channel_names", "file_ending"}:
        training = _nnunet_pairs(path, manifest)
    require(training or validation, f"{path} lists no labelled cases under `training`")
    if repeated := {pair.image for pair in training} & {pair.image for pair in validation}:
        logger.warning(f"{path} lists {min(repeated).name} for both training and validation")
    return Source(training, validation, *_structures(path, manifest.get("labels") or {}))


def _nnunet_pairs(path: Path, manifest: dict[str, Any]) -> list[Pair]:
    """The cases of nnU-Net v2: those under `dataset`, or else in `imagesTr` and `labelsTr`."""
    listed, stated, channels = map(manifest.get, ("dataset", "labels", "channel_names"))
    require(
        not (isinstance(stated, dict) and "ignore" in stated),
        f"{path} has an `ignore` label, and partly labelled scans are not supported",
    )
    if listed and isinstance(listed, dict):
        pairs = _pairs(path, "dataset", list(listed.values()))
    else:
        pairs = _pair_subfolders(path.parent, f"{path} needs imagesTr and labelsTr beside it")
    count = len(channels) if isinstance(channels, dict | list) else 0
    for pair in pairs:
        require(
            count in (0, 1 + len(pair.modalities)),
            f"{path} names {count} channel(s), but the case {pair.name} has "
            f"{1 + len(pair.modalities)} file(s) in {pair.image.parent}",
        )
    return pairs


def _lowered(mapping: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in mapping.items()}


def _pairs(path: Path, key: str, entries: Any) -> list[Pair]:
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


def _structures(path: Path, stated: Any) -> tuple[dict[str, int], dict[str, tuple[int, ...]]]:
    """The labels, and any regions.

    The Decathlon's JSON maps values to names. nnU-Net's maps names to values, or to lists of them,
    and one such list makes every name a region.
    """
    require(isinstance(stated, dict), f"{path}: `labels` must map label values to names")
    structures: dict[str, tuple[int, ...]] = {}
    for left, right in stated.items():
        is_by_value = left.strip().isdecimal() and not isinstance(right, list)
        value, name = (left, str(right).strip()) if is_by_value else (right, left.strip())
        items = value if isinstance(value, list) else [value]
        texts = [str(item).strip().removesuffix(".0") for item in items]
        require(
            all(re.fullmatch(r"\d{1,9}", text) and int(text) <= nifti.MAX_LABEL for text in texts),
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
    image_paths = _scans_in(images)
    maps = _by_case(labels, ((nifti.stem(path), [path]) for path in _scans_in(labels)))
    scans = _by_case(images, ((nifti.stem(path), [path]) for path in image_paths))
    # `img_0001` may be a case's number, so it is a modality only if the names do not pair without.
    if scans.keys() != maps.keys() and all(
        split_modality(path)[1] is not None for path in image_paths
    ):
        groups = group_modalities(image_paths).items()
        grouped = _by_case(images, ((case.name, paths) for case, paths in groups))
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
    """Its NIfTI files if it has any, as others are then usually their sources. Else all scans."""
    files.require_no_dangling_link(folder)
    require(folder.is_dir(), f"the folder {folder} does not exist")
    scans = list_scans(folder.absolute())
    require(scans, f"the folder {folder} holds no NIfTI, NRRD, MetaImage or DICOM files")
    niftis = [path for path in scans if nifti.is_nifti(path)]
    if niftis and (others := [path.name for path in scans if not nifti.is_nifti(path)]):
        logger.warning(f"left out of {folder}, beside NIfTI files: {files.count_and_name(others)}")
    return niftis or scans


def _by_case(
    folder: Path, named: Iterable[tuple[str, list[Path]]]
) -> dict[Sequence[str], list[Path]]:
    """Each scan's files, keyed by the words of its name other than `img`, `label` and so on."""
    found: dict[Sequence[str], list[Path]] = {}
    for name, paths in named:
        subfolders = paths[0].relative_to(folder.absolute()).parent
        # nnU-Net ends a first modality's name with _0000.
        text = f"{subfolders}/{re.sub(r'(?<=[0-9])_0000$', '', name)}"
        words = re.findall(r"\d+|[^\W\d_]+", text.lower())
        case = tuple(word for word in words if word not in (*_IMAGE_WORDS, *_LABEL_WORDS))
        if case in found:
            raise UserError(f"{found[case][0]} and {paths[0]} name the same case")
        found[case] = paths
    return found

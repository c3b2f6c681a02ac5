"""Finding the labelled cases in a Decathlon folder, or in two folders of images and labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

from recipes.volumes.data import nifti
from toolkit import UserError, files, logger, require

_MANIFEST = "dataset.json"
_IMAGE_WORDS = ("images", "image", "img", "scans", "volumes", "volume")
_LABEL_WORDS = ("labels", "label", "masks", "mask", "segmentations", "segmentation", "seg")


@dataclass(frozen=True)
class Pair:
    """The paths of one case's scan and label map."""

    image: Path
    label: Path

    @property
    def name(self) -> str:
        return nifti.stem(self.image)


@dataclass(frozen=True)
class Source:
    """The cases that `--data` or `--val_data` names."""

    training: list[Pair]
    validation: list[Pair] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    """The structures' names and values, if the source states them."""


def open_source(source: str) -> Source:
    """A Decathlon folder or JSON file, a folder of `images` and `labels`, or `IMAGES,LABELS`."""
    path = Path(source).expanduser().absolute()
    if not path.exists() and source.count(",") == 1:
        return _from_folders(*(Path(part.strip()).expanduser() for part in source.split(",")))
    require(path.exists(), f"{source} does not exist")
    if path.is_file():
        require(
            path.suffix.lower() == ".json",
            f"{source} is one file; name a folder of labelled scans, or its {_MANIFEST}",
        )
        return _from_manifest(path)
    children = {child.name.lower(): child for child in path.iterdir()}
    if _MANIFEST in children:
        return _from_manifest(children[_MANIFEST])
    images, labels = (
        [children[word + end] for word in words for end in ("tr", "") if word + end in children]
        for words in (_IMAGE_WORDS, _LABEL_WORDS)
    )
    require(
        images and labels,
        f"{source} holds neither a {_MANIFEST} nor the folders images and labels. "
        "Name two folders as IMAGES,LABELS",
    )
    return _from_folders(images[0], labels[0])


def _from_manifest(path: Path) -> Source:
    content = files.read_json(path)
    require(isinstance(content, dict), f"{path} must hold an object with a `training` list")
    manifest = _lowered(content)
    training, validation = (_pairs(path, manifest, key) for key in ("training", "validation"))
    require(training or validation, f"{path} lists no labelled cases under `training`")
    if repeated := {pair.image for pair in training} & {pair.image for pair in validation}:
        logger.warning(f"{path} lists {min(repeated).name} for both training and validation")
    return Source(training, validation, _labels(path, manifest.get("labels") or {}))


def _lowered(mapping: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in mapping.items()}


def _pairs(path: Path, manifest: dict[str, Any], key: str) -> list[Pair]:
    entries = manifest.get(key) or []
    require(isinstance(entries, list), f"{path}: `{key}` must be a list")
    pairs = []
    for entry in entries:
        fields = _lowered(entry) if isinstance(entry, dict) else {}
        names = [fields.get(role, "") for role in ("image", "label")]
        require(
            all(name and isinstance(name, str) for name in names),
            f"{path}: each entry of `{key}` needs one `image` and one `label` path, unlike {entry}",
        )
        paths = (path.parent / PureWindowsPath(name.strip()).as_posix() for name in names)
        pairs.append(Pair(*paths))
    return list(dict.fromkeys(pairs))


def _labels(path: Path, stated: Any) -> dict[str, int]:
    """Names to label values. The Decathlon's JSON maps values to names, and others the reverse."""
    require(isinstance(stated, dict), f"{path}: `labels` must map label values to names")
    labels: dict[str, int] = {}
    for left, right in stated.items():
        value, name = (left, right) if left.strip().isdecimal() else (right, left)
        value, name = str(value).strip(), str(name).strip()
        require(
            value.isdecimal() and int(value) <= nifti.MAX_LABEL,
            f"{path}: `labels` must map whole numbers to names, unlike {left!r}: {right!r}",
        )
        if int(value):
            labels[f"{name}_{value}" if name in labels else name] = int(value)
    return dict(sorted(labels.items(), key=lambda item: item[1]))


def _from_folders(images: Path, labels: Path) -> Source:
    scans, maps = _by_case(images), _by_case(labels)
    for cases, partners, folder in ((scans, maps, labels), (maps, scans, images)):
        if alone := [path for case, path in cases.items() if case not in partners]:
            more = f", nor have {len(alone) - 1} others" if len(alone) > 1 else ""
            raise UserError(f"{alone[0]} has no partner of the same name in {folder}{more}")
    return Source([Pair(path, maps[case]) for case, path in scans.items()])


def _by_case(folder: Path) -> dict[Sequence[str], Path]:
    """A folder's files, keyed by the words of their names other than `img`, `label` and so on."""
    require(folder.is_dir(), f"the folder {folder} does not exist")
    found: dict[Sequence[str], Path] = {}
    for name in files.list_files(folder, nifti.SUFFIXES):
        # nnU-Net ends a first modality's name with _0000.
        text = f"{Path(name).parent}/{re.sub(r'(?<=[0-9])_0000$', '', nifti.stem(name))}"
        words = re.findall(r"\d+|[^\W\d_]+", text.lower())
        case = tuple(word for word in words if word not in (*_IMAGE_WORDS, *_LABEL_WORDS))
        require(case not in found, f"{found.get(case)} and {folder / name} name the same case")
        found[case] = folder.absolute() / name
    require(found, f"the folder {folder} holds no .nii or .nii.gz files")
    return found

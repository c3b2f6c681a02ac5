"""A DICOM series as one nibabel image.

The grid is worked out from each slice's position. SimpleITK's series reader assumes even, untilted
slices, and so would misplace the voxels of a series with a gantry tilt or a missing file.
"""

from collections import defaultdict
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from recipes.volumes.data import itk
from toolkit import UserError, files, logger, require

_IMAGE_IO, _SERIES_UID = "GDCMImageIO", "0020|000e"
_PREAMBLE_BYTES = 128
_TOLERANCE_VOXELS = 0.25


def is_dicom(path: Path) -> bool:
    """Whether it is a DICOM file other than an index. Scanners often write no suffix."""
    if not path.is_file() or path.name.startswith(".") or path.name.upper() == "DICOMDIR":
        return False
    with path.open("rb") as file:
        file.seek(_PREAMBLE_BYTES)
        return file.read(4) == b"DICM" or path.suffix.lower() == ".dcm"


def open_series(path: Path) -> nibabel.Nifti1Image:
    """The one series in the folder `path`, or the series that the file `path` belongs to."""
    if path.is_dir():
        series = _series_in(path)
        require(series, f"the folder {path} holds no DICOM images")
        examples = [Path(slices[0].GetFileName()).name for slices in series.values()]
        require(
            len(series) == 1,
            f"{path} holds several DICOM series; name a file of one of the "
            f"{files.count_and_name(examples)}",
        )
        (slices,) = series.values()
    else:
        slices = [itk.read_header(path, _IMAGE_IO)]
        if slices[0].GetSize()[2] == 1:
            slices = _series_in(path.parent)[_series_uid(slices[0])]
    require(
        slices[0].GetNumberOfComponents() == 1,
        f"{path} holds colours; a scan has one intensity per voxel",
    )
    if len(slices) > 1:
        return _stacked(slices, path)
    require(slices[0].GetSize()[2] > 1, f"{path} is no volume: its series has one slice")
    return itk.open_image(Path(slices[0].GetFileName()), _IMAGE_IO)


def _series_uid(reader: Any) -> str:
    return reader.GetMetaData(_SERIES_UID) if reader.HasMetaDataKey(_SERIES_UID) else ""


def _series_in(folder: Path) -> dict[str, list[Any]]:
    itk.simple_itk()  # Its absence must not pass for an unreadable file.
    series, unreadable = defaultdict(list), []
    for path in filter(is_dicom, sorted(folder.iterdir())):
        try:
            reader = itk.read_header(path, _IMAGE_IO)
            series[_series_uid(reader)].append(reader)
        except UserError:  # Reports and contours are DICOM files too.
            unreadable.append(path.name)
    if unreadable:
        names = files.count_and_name(unreadable)
        logger.warning(f"left out of {folder}, as DICOM files with no readable image: {names}")
    return series


def _stacked(slices: list[Any], path: Path) -> nibabel.Nifti1Image:
    (width, height, _), affine = slices[0].GetSize(), itk.affine_of(slices[0])
    require(
        all(
            reader.GetSize() == (width, height, 1)
            and np.allclose(itk.affine_of(reader)[:3, :2], affine[:3, :2], atol=1e-3)
            for reader in slices
        ),
        f"the slices of {path} differ in size or direction, so they are not one volume",
    )
    normal = np.cross(affine[:3, 0], affine[:3, 1])
    slices = sorted(slices, key=lambda reader: itk.affine_of(reader)[:3, 3] @ normal)
    positions = np.array([itk.affine_of(reader)[:3, 3] for reader in slices])
    even, step = np.linspace(positions[0], positions[-1], len(slices), retstep=True)
    gaps = np.diff(positions @ normal) / np.linalg.norm(normal)
    require(
        gaps.min() > 0
        and np.linalg.norm(positions - even, axis=1).max() <= _TOLERANCE_VOXELS * gaps.mean(),
        f"the slices of {path} lie {gaps.min():.3g} to {gaps.max():.3g} mm apart, not evenly. "
        "Is one missing or repeated?",
    )
    affine[:3, 2], affine[:3, 3] = step, positions[0]

    def read() -> np.ndarray:
        return np.concatenate([itk.read_voxels(reader) for reader in slices], 2)

    return itk.lazy_image((width, height, len(slices)), affine, read)

"""Reading NRRD, MetaImage and DICOM through SimpleITK, as nibabel images.

A DICOM series gets its grid from each slice's position. SimpleITK's series reader assumes even,
untilted slices, so it would misplace the voxels of a series with a gantry tilt or a missing file.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import SimpleITK as sitk

from toolkit import UserError, files, logger, require

IMAGE_IOS = {
    ".nrrd": "NrrdImageIO",
    ".nhdr": "NrrdImageIO",
    ".mha": "MetaImageIO",
    ".mhd": "MetaImageIO",
}
# ITK's world axes point left, posterior and superior. This matrix converts in both directions.
_LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])
_DICOM_IO, _SERIES_UID = "GDCMImageIO", "0020|000e"
_IMAGE_TYPE = "0008|0008"
_PREAMBLE_BYTES = 128
_TOLERANCE_VOXELS = 0.25


@contextmanager
def _reporting(problem: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # ITK's message starts with the places in its source code, and ends with the cause.
        cause = str(error).strip().splitlines()[-1].rpartition("): ")[2]
        raise UserError(f"{problem}: {cause}") from None


def read_header(path: Path, image_io: str) -> Any:
    """Return a SimpleITK reader that knows the file's grid. Its `Execute` reads the voxels."""
    reader = sitk.ImageFileReader()
    reader.SetImageIO(image_io)
    reader.SetFileName(str(path))
    with _reporting(f"{path} cannot be read"):
        reader.ReadImageInformation()
    return reader


def _read_voxels(reader: Any) -> np.ndarray:
    """Read the voxels as `[x, y, z, ...]`. SimpleITK's own arrays have the reverse order."""
    with _reporting(f"{reader.GetFileName()} cannot be read"):
        voxels = sitk.GetArrayFromImage(reader.Execute())
    return np.moveaxis(voxels.T, 0, -1) if reader.GetNumberOfComponents() > 1 else voxels.T


def _affine_of(reader: Any) -> np.ndarray:
    """Return the affine from voxel indices to RAS millimetres."""
    axes = np.reshape(reader.GetDirection(), (reader.GetDimension(), -1)) * reader.GetSpacing()
    return _LPS_TO_RAS @ nibabel.affines.from_matvec(axes[:3, :3], reader.GetOrigin()[:3])


@dataclass(frozen=True)
class _LazyVoxels:
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    dtype = np.dtype(np.float32)
    is_proxy = True

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read(), dtype)


def _lazy_image(
    shape: tuple[int, ...], affine: np.ndarray, read: Callable[[], np.ndarray]
) -> nibabel.Nifti1Image:
    """Make an image that calls `read` when its voxels are asked for."""
    image = nibabel.Nifti1Image(_LazyVoxels(shape, read), affine, dtype=np.float32)
    image.header.set_xyzt_units("mm")
    return image


def open_image(reader: Any) -> nibabel.Nifti1Image:
    """Open a single file, from the result of `read_header`."""
    shape, components = reader.GetSize(), reader.GetNumberOfComponents()
    require(len(shape) >= 3, f"{reader.GetFileName()} is no volume: its shape is {shape}")
    shape += (components,) * (components > 1)
    return _lazy_image(shape, _affine_of(reader), lambda: _read_voxels(reader))


def write_image(voxels: np.ndarray, affine: np.ndarray, path: Path) -> None:
    """Write `[x, y, z]` or `[x, y, z, channels]`, whose `affine` gives RAS millimetres."""
    image = sitk.GetImageFromArray(voxels.swapaxes(0, 2), isVector=voxels.ndim > 3)
    axes, origin = nibabel.affines.to_matvec(_LPS_TO_RAS @ affine)
    spacing = np.linalg.norm(axes, axis=0)
    image.SetOrigin(origin.tolist())
    image.SetSpacing(spacing.tolist())
    image.SetDirection((axes / spacing).ravel().tolist())
    # MetaImage's writer would change an ending in capitals.
    written = path.with_suffix(path.suffix.lower())
    try:
        with _reporting(f"cannot write a {written.suffix} file in {path.parent}"):
            sitk.WriteImage(image, str(written), useCompression=True)
    finally:
        if written.exists():
            written.replace(path)


def is_dicom(path: Path) -> bool:
    """Tell whether `path` is a DICOM file other than an index. Scanners often write no suffix."""
    if not path.is_file() or path.name.startswith(".") or path.name.upper() == "DICOMDIR":
        return False
    with path.open("rb") as file:
        file.seek(_PREAMBLE_BYTES)
        return file.read(4) == b"DICM" or path.suffix.lower() == ".dcm"


def open_series(path: Path) -> nibabel.Nifti1Image:
    """Open the only series in the folder `path`, or the series that the file `path` belongs to."""
    if path.is_dir():
        series = _series_in(path)
        require(series, f"the folder {path} holds no DICOM images")
        # A scanner may give its localisers a series of their own.
        series = {
            uid: slices
            for uid, slices in series.items()
            if any("LOCALIZER" not in _tag(reader, _IMAGE_TYPE) for reader in slices)
        } or series
        examples = [_name_of(slices[0]) for slices in series.values()]
        require(
            len(series) == 1,
            f"{path} holds several DICOM series; name a file of one of the "
            f"{files.count_and_name(examples)}",
        )
        (slices,) = series.values()
    else:
        slices = [read_header(path, _DICOM_IO)]
        if slices[0].GetSize()[2] == 1:
            slices = _series_in(path.parent).get(_tag(slices[0], _SERIES_UID), slices)
    require(
        "MOSAIC" not in _tag(slices[0], _IMAGE_TYPE),
        f"{path} is a Siemens mosaic, with a whole volume tiled in each file. Convert it first: "
        "dcm2niix -o OUT FOLDER",
    )
    slices = _without_strays(slices, path)
    require(
        slices[0].GetNumberOfComponents() == 1,
        f"{path} holds colours; a scan has one intensity per voxel",
    )
    if len(slices) > 1:
        return _stacked(slices, path)
    require(slices[0].GetSize()[2] > 1, f"{path} is no volume: its series has one slice")
    return open_image(slices[0])


def _tag(reader: Any, tag: str) -> str:
    return reader.GetMetaData(tag) if reader.HasMetaDataKey(tag) else ""


def _name_of(reader: Any) -> str:
    return Path(reader.GetFileName()).name


def _without_strays(slices: list[Any], path: Path) -> list[Any]:
    """Leave out a series' localisers, and each second copy of a slice."""
    by_place: dict[bytes, Any] = {}
    strays = []
    for reader in slices:
        if "LOCALIZER" in _tag(reader, _IMAGE_TYPE):
            strays.append(reader)
            continue
        first = by_place.setdefault(
            (_affine_of(reader)[:3, [0, 1, 3]].round(3) + 0).tobytes(), reader
        )
        if first is not reader:
            require(
                np.array_equal(_read_voxels(first), _read_voxels(reader)),
                f"{path}: {_name_of(first)} and {_name_of(reader)} are different images of one "
                "slice. Keep one echo or time point in the folder",
            )
            strays.append(reader)
    if strays and by_place:
        names = files.count_and_name(list(map(_name_of, strays)))
        logger.warning(f"left out of {path}, as localisers or repeated slices: {names}")
    return list(by_place.values()) or slices


def _series_in(folder: Path) -> dict[str, list[Any]]:
    """Read the headers of a folder's DICOM images, grouped by series."""
    series, unreadable = defaultdict(list), []
    for path in filter(is_dicom, sorted(folder.iterdir())):
        try:
            reader = read_header(path, _DICOM_IO)
            series[_tag(reader, _SERIES_UID)].append(reader)
        except UserError:  # Reports and contours are DICOM files too.
            unreadable.append(path.name)
    if unreadable:
        names = files.count_and_name(unreadable)
        logger.warning(f"left out of {folder}, as DICOM files with no readable image: {names}")
    return series


def _stacked(slices: list[Any], path: Path) -> nibabel.Nifti1Image:
    """Sort slices by position and stack them. They must be parallel and evenly spaced."""
    (width, height, _), affine = slices[0].GetSize(), _affine_of(slices[0])
    for reader in slices:
        require(
            reader.GetSize() == (width, height, 1)
            and np.allclose(_affine_of(reader)[:3, :2], affine[:3, :2], atol=1e-3),
            f"the slices of {path} differ in size or direction, as {_name_of(slices[0])} and "
            f"{_name_of(reader)} do, so they are not one volume",
        )
    normal = np.cross(affine[:3, 0], affine[:3, 1])
    slices = sorted(slices, key=lambda reader: _affine_of(reader)[:3, 3] @ normal)
    positions = np.array([_affine_of(reader)[:3, 3] for reader in slices])
    even, step = np.linspace(positions[0], positions[-1], len(slices), retstep=True)
    gaps = np.diff(positions @ normal) / np.linalg.norm(normal)
    require(
        gaps.min() > 0
        and np.linalg.norm(positions - even, axis=1).max() <= _TOLERANCE_VOXELS * gaps.mean(),
        f"the slices of {path} lie {gaps.min():.3g} to {gaps.max():.3g} mm apart, not evenly. "
        f"Is one missing after {_name_of(slices[gaps.argmax()])}?",
    )
    affine[:3, 2], affine[:3, 3] = step, positions[0]
    shape = (width, height, len(slices))
    return _lazy_image(shape, affine, lambda: np.concatenate(list(map(_read_voxels, slices)), 2))

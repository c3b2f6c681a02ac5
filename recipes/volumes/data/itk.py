"""NRRD and MetaImage files through SimpleITK, as nibabel images."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from toolkit import UserError, require

IMAGE_IOS = {
    ".nrrd": "NrrdImageIO",
    ".nhdr": "NrrdImageIO",
    ".mha": "MetaImageIO",
    ".mhd": "MetaImageIO",
}
# ITK's world axes point left, posterior and superior. This is its own inverse.
_LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])


def simple_itk() -> Any:
    try:
        import SimpleITK
    except ImportError:
        raise UserError(
            "NRRD, MetaImage and DICOM need SimpleITK: pip install '.[segmentation]'"
        ) from None
    return SimpleITK


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # ITK's message starts with the places in its source code, and ends with the cause.
        cause = str(error).strip().splitlines()[-1].rpartition("): ")[2]
        raise UserError(f"{path} cannot be read: {cause}") from None


def read_header(path: Path, image_io: str) -> Any:
    """A SimpleITK reader that knows the file's grid. Its `Execute` reads the voxels."""
    reader = simple_itk().ImageFileReader()
    reader.SetImageIO(image_io)
    reader.SetFileName(str(path))
    with reading(path):
        reader.ReadImageInformation()
    return reader


def read_voxels(reader: Any) -> np.ndarray:
    """`[x, y, z, ...]`, where SimpleITK's arrays run the other way."""
    with reading(reader.GetFileName()):
        voxels = simple_itk().GetArrayFromImage(reader.Execute())
    return np.moveaxis(voxels.T, 0, -1) if reader.GetNumberOfComponents() > 1 else voxels.T


def affine_of(reader: Any) -> np.ndarray:
    """From voxel indices to RAS millimetres."""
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


def lazy_image(
    shape: tuple[int, ...], affine: np.ndarray, read: Callable[[], np.ndarray]
) -> nibabel.Nifti1Image:
    """An image that calls `read` when its voxels are asked for."""
    image = nibabel.Nifti1Image(_LazyVoxels(shape, read), affine, dtype=np.float32)
    image.header.set_xyzt_units("mm")
    return image


def open_image(path: Path, image_io: str) -> nibabel.Nifti1Image:
    reader = read_header(path, image_io)
    shape, components = reader.GetSize(), reader.GetNumberOfComponents()
    require(len(shape) >= 3, f"{path} is no volume: its shape is {shape}")
    shape += (components,) * (components > 1)
    return lazy_image(shape, affine_of(reader), lambda: read_voxels(reader))


def write_image(voxels: np.ndarray, affine: np.ndarray, path: Path) -> None:
    """Write `[x, y, z]` or `[x, y, z, channels]`, whose `affine` gives RAS millimetres."""
    sitk = simple_itk()
    image = sitk.GetImageFromArray(voxels.swapaxes(0, 2), isVector=voxels.ndim > 3)
    axes, origin = nibabel.affines.to_matvec(_LPS_TO_RAS @ affine)
    spacing = np.linalg.norm(axes, axis=0)
    image.SetOrigin(origin.tolist())
    image.SetSpacing(spacing.tolist())
    image.SetDirection((axes / spacing).ravel().tolist())
    # MetaImage's writer would change an ending in capitals.
    written = path.with_suffix(path.suffix.lower())
    try:
        sitk.WriteImage(image, str(written), useCompression=True)
    except RuntimeError as error:
        raise OSError(None, str(error).strip().splitlines()[-1]) from None
    finally:
        if written.exists():
            written.replace(path)

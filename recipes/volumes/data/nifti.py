"""NIfTI files in any orientation, seen with their axes pointing right, anterior and superior."""

import itertools
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import nibabel
import numpy as np
from nibabel import orientations
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError

from toolkit import UserError, require

SUFFIXES = (".nii", ".nii.gz")
MAX_VOXELS = 1 << 30
MAX_LABEL = 65535
# Far above what rounding does to an affine, and below the half voxel of a real misalignment.
_GRID_TOLERANCE_VOXELS = 0.25
_MILLIMETRES_BY_UNIT_CODE = {1: 1e3, 3: 1e-3}
_RAS = orientations.axcodes2ornt("RAS")


def stem(path: str | Path) -> str:
    """The file name without .nii or .nii.gz."""
    name = Path(path).name
    return next((name[: -len(end)] for end in SUFFIXES if name.lower().endswith(end)), name)


@contextmanager
def _reading(name: object) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError, zlib.error, ImageFileError, HeaderDataError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"{name} cannot be read as NIfTI: {cause}") from None


@dataclass(frozen=True)
class Scan:
    """An image or a label map. Its voxels are read only when asked for.

    Shapes, spacings and arrays are in RAS order. Reorienting only flips and swaps axes, so the
    file's orientation changes no value.
    """

    nifti: nibabel.Nifti1Image
    name: str

    @classmethod
    def open(cls, path: Path) -> "Scan":
        require(path.is_file(), f"{path} does not exist")
        require(path.name.lower().endswith(SUFFIXES), f"{path} is not a .nii or .nii.gz file")
        with _reading(path):
            nifti = nibabel.load(path, mmap=False)
        assert isinstance(nifti, nibabel.Nifti1Image)
        return cls(nifti, str(path))

    def __post_init__(self) -> None:
        shape, affine = self.nifti.shape, self.nifti.affine
        require(len(shape) >= 3 and min(shape), f"{self.name} is no volume: its shape is {shape}")
        require(
            math.prod(shape) <= MAX_VOXELS,
            f"{self.name} is over the limit of {MAX_VOXELS:,} voxels: its shape is {shape}",
        )
        require(
            self.nifti.get_data_dtype().kind in "iuf",
            f"{self.name} holds colours or complex numbers; save one intensity per voxel",
        )
        require(
            np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3,
            f"{self.name} has an affine that gives its voxels no size",
        )

    @cached_property
    def _orientation(self) -> np.ndarray:
        return orientations.io_orientation(self.nifti.affine)

    @cached_property
    def _affine(self) -> np.ndarray:
        """From RAS voxel indices to millimetres."""
        unit = _MILLIMETRES_BY_UNIT_CODE.get(int(self.nifti.header["xyzt_units"]) & 7, 1.0)
        reorient = orientations.inv_ornt_aff(self._orientation, self.nifti.shape[:3])
        return np.diag([unit, unit, unit, 1]) @ self.nifti.affine @ reorient

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.nifti.shape[axis] for axis in self._orientation[:, 0].argsort())

    @property
    def spacing(self) -> tuple[float, ...]:
        return tuple(float(f"{size:.5g}") for size in nibabel.affines.voxel_sizes(self._affine))

    @property
    def channels(self) -> int:
        return math.prod(self.nifti.shape[3:])

    def _voxels(self) -> np.ndarray:
        with _reading(self.name):
            voxels = np.asanyarray(self.nifti.dataobj).reshape(*self.nifti.shape[:3], -1)
        return np.moveaxis(orientations.apply_orientation(voxels, self._orientation), -1, 0)

    def intensities(self) -> np.ndarray:
        """float32 `[channels, x, y, z]`. Voxels that are not finite become the darkest value."""
        voxels = np.array(self._voxels(), np.float32, order="C")
        for channel in voxels:
            finite = np.isfinite(channel)
            require(finite.any(), f"{self.name} holds no finite values")
            if not finite.all():
                channel[~finite] = channel[finite].min()
        return voxels

    def labels(self) -> np.ndarray:
        """uint16 `[x, y, z]`."""
        require(self.channels == 1, f"{self.name} has {self.channels} channels; a label map has 1")
        (voxels,) = self._voxels()
        whole = voxels.round()
        # Files with a scale factor in their header hold nearly whole numbers.
        require(
            (whole is voxels or np.allclose(voxels, whole, rtol=0, atol=0.05))
            and 0 <= whole.min() <= whole.max() <= MAX_LABEL,
            f"{self.name} is not a label map of whole numbers from 0 to {MAX_LABEL}",
        )
        return np.ascontiguousarray(whole, np.uint16)

    def require_same_grid(self, other: "Scan") -> None:
        pair = f"{self.name} and {other.name} are on different grids"
        require(
            self.shape == other.shape,
            f"{pair}: their shapes are {self.nifti.shape[:3]} and {other.nifti.shape[:3]}",
        )
        corners = list(itertools.product(*((0, side) for side in self.shape)))
        moved = nibabel.affines.apply_affine(np.linalg.inv(self._affine) @ other._affine, corners)
        distance = np.abs(moved - corners).max()
        require(
            distance <= _GRID_TOLERANCE_VOXELS,
            f"{pair}: their affines put them up to {distance:.1f} voxels apart",
        )

    def label_image(self, labels: np.ndarray) -> nibabel.Nifti1Image:
        """RAS label values as an image with this scan's own axes, shape and affine."""
        back = orientations.ornt_transform(_RAS, self._orientation)
        voxels = orientations.apply_orientation(labels, back)
        image = type(self.nifti)(voxels, self.nifti.affine, self.nifti.header, dtype=voxels.dtype)
        image.header.set_intent("label")
        image.header["cal_min"] = image.header["cal_max"] = 0  # Clear the scan's display range.
        image.header.extensions.clear()
        return image

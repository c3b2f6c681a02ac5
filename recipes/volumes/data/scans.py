"""Finding, reading and writing scans. Their arrays are in RAS order, however they are stored."""

import itertools
import math
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import nibabel
import numpy as np
from nibabel import orientations
from nibabel.arrayproxy import ArrayProxy
from nibabel.filebasedimages import ImageFileError
from nibabel.openers import ImageOpener
from nibabel.spatialimages import HeaderDataError

from recipes.volumes.data import itk
from toolkit import UserError, files, logger, require

NIFTI_SUFFIXES = (".nii", ".nii.gz")
SUFFIXES = (*NIFTI_SUFFIXES, *itk.IMAGE_IOS)
WRITTEN_SUFFIXES = (*NIFTI_SUFFIXES, ".nrrd", ".mha")
MAX_VOXELS = 1 << 30
MAX_LABEL = 65535
# This is far more than an affine's rounding error, and less than a real half-voxel misalignment.
_GRID_TOLERANCE_VOXELS = 0.25
_MILLIMETRES_BY_UNIT_CODE = {1: 1e3, 3: 1e-3}
_RAS = orientations.axcodes2ornt("RAS")
_READ_ERRORS = (OSError, EOFError, ValueError, OverflowError, zlib.error)


def stem(path: str | Path) -> str:
    """Return the file name without .nii.gz or another of the `SUFFIXES`."""
    name = Path(path).name
    return next((name[: -len(end)] for end in SUFFIXES if name.lower().endswith(end)), name)


def is_nifti(path: Path) -> bool:
    return path.name.lower().endswith(NIFTI_SUFFIXES)


@contextmanager
def _reading(name: object) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise UserError(f"{name} does not fit in the memory that is free") from None
    except (*_READ_ERRORS, ImageFileError, HeaderDataError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{name} cannot be read: {cause}") from None


def _holds_all_voxels(proxy: ArrayProxy) -> bool:
    """Tell whether a file is as long as its header says, without allocating that much memory."""
    size = proxy.offset + math.prod(proxy.shape) * proxy.dtype.itemsize
    if proxy.file_like.lower().endswith(".gz"):
        # A whole gzip file ends with its unpacked size, which spares unpacking it here.
        with Path(proxy.file_like).open("rb") as packed:
            packed.seek(-4, os.SEEK_END)
            if int.from_bytes(packed.read(), "little") == size % 2**32:
                return True
    with ImageOpener(proxy.file_like) as file:
        file.seek(size - 1)
        return bool(file.read(1))


@dataclass(frozen=True)
class Scan:
    """An image or a label map. Its voxels are read only when asked for.

    Shapes, spacings and arrays are in RAS order. Reorienting only flips and swaps axes, so the
    file's orientation changes no value.
    """

    nifti: nibabel.Nifti1Image
    name: str
    modalities: tuple["Scan", ...] = ()
    """Further channels on the same grid, from files of their own."""

    @classmethod
    def open(cls, path: Path, *modalities: Path) -> "Scan":
        """Read the header of a NIfTI, NRRD or MetaImage file, or of a DICOM series."""
        files.require_no_dangling_link(path)
        require(path.exists(), f"{path} does not exist")
        with _reading(path):
            if is_nifti(path):
                # Given a relative path, nibabel would take `~old scans` for a user's home.
                nifti = nibabel.load(path.absolute(), mmap=False)
            elif image_io := itk.IMAGE_IOS.get(path.suffix.lower()):
                nifti = itk.open_image(itk.read_header(path, image_io))
            elif path.is_dir() or itk.is_dicom(path):
                nifti = itk.open_series(path)
            else:
                raise UserError(f"{path} is not a NIfTI, NRRD, MetaImage or DICOM file")
        if not isinstance(nifti, nibabel.Nifti1Image):
            raise UserError(f"{path} is no volume: it is a {type(nifti).__name__}")
        return cls(nifti, str(path), tuple(map(cls.open, modalities)))

    def __post_init__(self) -> None:
        shape, affine = self.nifti.shape, self.nifti.affine
        is_volume = len(shape) >= 3 and min(shape) > 0
        require(is_volume, f"{self.name} is no volume: its shape is {shape}")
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
        proxy = self.nifti.dataobj
        if isinstance(proxy, ArrayProxy) and isinstance(proxy.file_like, str):
            with _reading(self.name):
                is_whole = _holds_all_voxels(proxy)
            require(is_whole, f"{self.name} cannot be read: it is cut short of its shape {shape}")
        for modality in self.modalities:
            self.require_same_grid(modality)

    @cached_property
    def _orientation(self) -> np.ndarray:
        return orientations.io_orientation(self.nifti.affine)

    @property
    def affine_mm(self) -> np.ndarray:
        """The affine from the file's voxel indices to millimetres, whatever the header's unit."""
        unit = _MILLIMETRES_BY_UNIT_CODE.get(int(self.nifti.header["xyzt_units"]) & 7, 1.0)
        return np.diag([unit, unit, unit, 1]) @ self.nifti.affine

    @cached_property
    def _affine(self) -> np.ndarray:
        """The affine from RAS voxel indices to millimetres."""
        return self.affine_mm @ orientations.inv_ornt_aff(self._orientation, self.nifti.shape[:3])

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.nifti.shape[axis] for axis in self._orientation[:, 0].argsort())

    @property
    def spacing(self) -> tuple[float, ...]:
        return tuple(float(f"{size:.5g}") for size in nibabel.affines.voxel_sizes(self._affine))

    @property
    def channels(self) -> int:
        return sum(math.prod(scan.nifti.shape[3:]) for scan in (self, *self.modalities))

    def _voxels(self) -> np.ndarray:
        with _reading(self.name):
            voxels = np.asanyarray(self.nifti.dataobj).reshape(*self.nifti.shape[:3], -1)
        return np.moveaxis(orientations.apply_orientation(voxels, self._orientation), -1, 0)

    def intensities(self) -> np.ndarray:
        """Read float32 `[channels, x, y, z]`. Non-finite voxels become the darkest value."""
        voxels = np.array(self._voxels(), np.float32, order="C")
        for channel in voxels:
            finite = np.isfinite(channel)
            require(finite.any(), f"{self.name} holds no finite values")
            if not finite.all():
                channel[~finite] = channel[finite].min()
        others = [modality.intensities() for modality in self.modalities]
        return np.concatenate([voxels, *others]) if others else voxels

    def labels(self) -> np.ndarray:
        """Read a label map as uint16 `[x, y, z]`."""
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
        """Refuse a scan whose voxels lie elsewhere. Its orientation may differ."""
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

    def image_on_grid(self, voxels: np.ndarray, intent: str = "none") -> nibabel.Nifti1Image:
        """Turn RAS `[x, y, z, ...]` into an image with this scan's axes, shape and affine."""
        back = orientations.ornt_transform(_RAS, self._orientation)
        voxels = orientations.apply_orientation(voxels, back)
        image = type(self.nifti)(voxels, self.nifti.affine, self.nifti.header, dtype=voxels.dtype)
        image.header.set_intent(intent)
        image.header["cal_min"] = image.header["cal_max"] = 0  # Clear the scan's display range.
        image.header.extensions.clear()
        return image


def save_image(image: nibabel.Nifti1Image, path: str | Path) -> None:
    """Write a label map or probabilities. An earlier file is replaced only by a whole one.

    Args:
        image: An image that `Segmenter` returned.
        path: A name that ends in .nii, .nii.gz, .nrrd or .mha.
    """
    path = files.user_path(path)
    name = path.name.lower()
    require(name.endswith(WRITTEN_SUFFIXES), f"{path} must end in {', '.join(WRITTEN_SUFFIXES)}")
    with files.atomic(path) as partial:
        if is_nifti(path):
            image.to_filename(partial.absolute())
        else:
            itk.write_image(np.asanyarray(image.dataobj), Scan(image, name).affine_mm, partial)


def list_scans(folder: Path) -> list[Path]:
    """List a tree's scan files and DICOM folders. Other files are named in a warning."""
    others: list[str] = []
    scans = [folder / name for name in files.list_files(folder, SUFFIXES, others)]
    series = dict.fromkeys((folder / name).parent for name in others if itk.is_dicom(folder / name))
    used = {path for scan in (*scans, *series) for path in stored_files(scan)}
    if unused := [name for name in others if folder / name not in used]:
        logger.warning(f"left out of {folder}, as not scans: {files.count_and_name(unused)}")
    return [*scans, *series]


def stored_files(scan: Path) -> list[Path]:
    """List the files that hold a scan, such as a series' slices, or a header and its voxels."""
    if scan.is_dir():
        return [path for path in sorted(scan.iterdir()) if itk.is_dicom(path)]
    if scan.suffix.lower() in (".nhdr", ".mhd"):
        voxels = (scan.with_suffix(suffix) for suffix in (".raw", ".zraw", ".raw.gz"))
        return [scan, *filter(Path.is_file, voxels)]
    return [scan]


def split_modality(path: Path) -> tuple[str, int | None]:
    """Split nnU-Net's `CASE_0001.nii.gz` into case and channel. Other names have no channel."""
    match = re.fullmatch(r"(.+)_([0-9]{4})", stem(path))
    return (match[1], int(match[2])) if match else (stem(path), None)


def modalities_beside(path: Path) -> list[Path]:
    """List `CASE_0000`, `CASE_0001` and so on if `path` is one of them, and else `path` alone."""
    case, channel = split_modality(path)
    if channel is None:
        return [path]
    ending, found = path.name.removeprefix(stem(path)), list[Path]()
    while (following := path.with_name(f"{case}_{len(found):04d}{ending}")).exists():
        found.append(following)
    return found if path in found else [path]

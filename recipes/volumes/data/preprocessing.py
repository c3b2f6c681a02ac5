"""Preprocessing a scan: resampling, cropping empty borders, and normalising intensities."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
import torch
from monai.transforms import generate_spatial_bounding_box
from torch import Tensor

from recipes.volumes.config import Config, Preprocessing
from recipes.volumes.data.scans import MAX_VOXELS, Scan, modalities_beside
from toolkit import files, require

Voxels = Sequence[int] | np.ndarray
ImageOrPath = str | Path | nibabel.Nifti1Image
ScanSource = Scan | ImageOrPath | Sequence[ImageOrPath]


@dataclass(frozen=True)
class Grid:
    """A scan's voxels at another spacing. The first voxel stays where it is."""

    scan_shape: tuple[int, ...]
    steps: tuple[float, ...]
    """Along each axis, the new spacing divided by the scan's."""

    @property
    def shape(self) -> tuple[int, ...]:
        sides = zip(self.scan_shape, self.steps, strict=True)
        return tuple(round((side - 1) / step + 1) for side, step in sides)

    def resample(self, volume: Tensor) -> Tensor:
        """Resample `[channels, x, y, z]`: trilinear for floats, nearest-neighbour for integers."""
        for axis in range(3):
            if self.steps[axis] != 1:
                positions = torch.arange(self.shape[axis], dtype=torch.float64) * self.steps[axis]
                volume = sample_axis(volume, axis + 1, positions)
        return volume

    def scan_positions(self, axis: int) -> Tensor:
        """Return the coordinates of the scan's voxels on this grid, along one axis."""
        positions = torch.arange(self.scan_shape[axis], dtype=torch.float64) / self.steps[axis]
        return positions.clamp(max=self.shape[axis] - 1)


def sample_axis(volume: Tensor, dim: int, positions: Tensor) -> Tensor:
    """Interpolate `volume` at `positions` along one dimension, clamping them to its ends."""
    positions = positions.clamp(0, volume.shape[dim] - 1)

    def at(whole_positions: Tensor) -> Tensor:
        return volume.index_select(dim, whole_positions.long().to(volume.device))

    if not volume.is_floating_point():
        return at(positions.round())
    weights = positions.frac().to(volume).view(-1, *[1] * (volume.ndim - dim - 1))
    return at(positions.floor()).lerp_(at(positions.ceil()), weights)


def cut(volume: Tensor, start: Voxels, size: Voxels, fill: Tensor) -> Tensor:
    """Cut a box from `[channels, x, y, z]`. Outside it, channel `c` is padded with `fill[c]`."""
    box = fill.to(volume).view(-1, 1, 1, 1).repeat(1, *size)
    low, high = np.clip([start, np.add(start, size)], 0, volume.shape[1:])
    box[:, *map(slice, low - start, high - start)] = volume[:, *map(slice, low, high)]
    return box


@dataclass(frozen=True)
class Volume:
    """A preprocessed scan."""

    image: Tensor
    """float32 `[channels, x, y, z]`."""
    background: Tensor
    """Each channel's value for empty space, to pad with."""
    start: Tensor
    """The position of the image's first voxel on the uncropped grid."""

    @property
    def box(self) -> tuple[slice, ...]:
        sides = zip(self.start.tolist(), self.image.shape[1:], strict=True)
        return tuple(slice(first, first + length) for first, length in sides)


def grid_for(scan: Scan, settings: Preprocessing) -> Grid:
    """Return the grid that the scan is resampled to, or refuse one over the size limit."""
    spacings = zip(scan.spacing, settings.spacing or scan.spacing, strict=True)
    grid = Grid(scan.shape, tuple(new / old for old, new in spacings))
    require(
        scan.channels * math.prod(grid.shape) <= MAX_VOXELS,
        f"{scan.name} has voxels of {list(scan.spacing)} mm. Resampled it would have the shape "
        f"{grid.shape}, over the limit of {MAX_VOXELS:,} voxels",
    )
    return grid


def require_fit(scan: Scan, config: Config) -> None:
    """Refuse, from its header alone, a scan that the model cannot take."""
    require(
        scan.channels == config.channels,
        f"{scan.name} has {scan.channels} channel(s), and the model takes {config.channels}. "
        "Modalities belong on a file's fourth axis, or in files NAME_0000, NAME_0001 and so on",
    )
    grid_for(scan, config.preprocessing)


def as_scan(source: ScanSource) -> Scan:
    """Open a path, wrap an image, or join a list of either as the modalities of one scan."""
    if isinstance(source, Scan):
        return source
    if isinstance(source, str | Path):
        return Scan.open(files.user_path(source))
    if not isinstance(source, Sequence):
        return Scan(source, source.get_filename() or "the scan")
    require(source, "a scan needs at least one modality")
    first, *others = map(as_scan, source)
    return Scan(first.nifti, first.name, tuple(others))


def open_for_model(source: ScanSource, config: Config) -> Scan:
    """Open a scan and check that it fits. A file with too few channels brings its modalities."""
    scan = as_scan(source)
    if isinstance(source, str | Path) and scan.channels < config.channels:
        scan = Scan.open(*modalities_beside(Path(scan.name)))
    require_fit(scan, config)
    return scan


def preprocess(scan: Scan, settings: Preprocessing) -> Volume:
    """Read, resample, crop and normalise a scan."""
    image = grid_for(scan, settings).resample(torch.from_numpy(scan.intensities()))
    start = [0, 0, 0]
    if settings.crop:
        occupied = image > settings.input_range[0] if settings.normalise == "range" else image != 0
        if occupied.any():
            start, end = generate_spatial_bounding_box(occupied, allow_smaller=True)
            image = image[:, *map(slice, start, end)].contiguous()
    background = [_normalise(channel, settings) for channel in image]
    return Volume(image, torch.tensor(background), torch.tensor(start))


def _normalise(channel: Tensor, settings: Preprocessing) -> float:
    """Normalise in place, and return the value that empty space becomes."""
    if settings.normalise == "range":
        (low, high), (new_low, new_high) = settings.input_range, settings.output_range
        channel.clamp_(low, high).sub_(low).mul_((new_high - new_low) / (high - low)).add_(new_low)
        return new_low
    if settings.normalise == "nonzero":
        occupied = channel != 0
        if occupied.any():
            channel[occupied] = _standardised(channel[occupied])
        return 0.0
    return channel.copy_(_standardised(channel)).min().item()


def _standardised(values: Tensor) -> Tensor:
    # NumPy is used because torch's sums depend on the thread count, and the cache must not.
    mean, std = values.numpy().mean(dtype=float), values.numpy().std(dtype=float)
    return (values - mean) / (std or 1)

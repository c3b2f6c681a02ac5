"""Preprocessing a scan: resampling, cropping empty borders, and normalising intensities."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import nibabel
import torch
from monai.transforms import generate_spatial_bounding_box
from torch import Tensor

from recipes.volumes.config import Config, Preprocessing
from recipes.volumes.data.folders import modalities_beside
from recipes.volumes.data.grid import Grid
from recipes.volumes.data.nifti import MAX_VOXELS, Scan
from toolkit import files, require

ImageOrPath = str | Path | nibabel.Nifti1Image
ScanSource = Scan | ImageOrPath | Sequence[ImageOrPath]


@dataclass(frozen=True)
class Volume:
    """A preprocessed scan."""

    image: Tensor
    """float32 `[channels, x, y, z]`."""
    background: Tensor
    """Each channel's value for empty space, to pad with."""
    start: Tensor
    """Where the image's first voxel lies on the uncropped grid."""

    @property
    def box(self) -> tuple[slice, ...]:
        sides = zip(self.start.tolist(), self.image.shape[1:], strict=True)
        return tuple(slice(first, first + length) for first, length in sides)


def grid_for(scan: Scan, settings: Preprocessing) -> Grid:
    """The grid that the scan is resampled to. Refuses one over the size limit."""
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
    """A scan that fits the model. A file with too few channels brings its other modalities."""
    scan = as_scan(source)
    if isinstance(source, str | Path) and scan.channels < config.channels:
        scan = Scan.open(*modalities_beside(Path(scan.name)))
    require_fit(scan, config)
    return scan


def preprocess(scan: Scan, settings: Preprocessing) -> Volume:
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
    """Normalise in place, and return what empty space becomes."""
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
    # NumPy, because torch's sums depend on the thread count, and the cache must not.
    mean, std = values.numpy().mean(dtype=float), values.numpy().std(dtype=float)
    return (values - mean) / (std or 1)

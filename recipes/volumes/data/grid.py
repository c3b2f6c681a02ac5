"""Resampling between a scan's voxel grid and the network's, and cutting padded boxes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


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
        """The coordinates of the scan's voxels on this grid, along one axis."""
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


def cut(volume: Tensor, start: Sequence[int], size: Sequence[int], fill: Tensor) -> Tensor:
    """Cut a box from `[channels, x, y, z]`. Outside it, channel `c` is padded with `fill[c]`."""
    inside: list[slice] = []
    padding: list[int] = []
    for first, length, side in zip(start, size, volume.shape[1:], strict=True):
        low, high = (min(max(edge, 0), side) for edge in (first, first + length))
        before = min(max(-first, 0), length)
        inside.append(slice(low, high))
        padding[:0] = [before, length - before - (high - low)]
    channels = zip(volume[:, *inside], fill.tolist(), strict=True)
    return torch.stack([F.pad(channel, padding, value=value) for channel, value in channels])

"""Sliding-window inference that never holds the logits of a whole scan.

Windows advance along the first axis. Once a row of them is done, the planes that no later window
touches are final, and are turned into labels at the scan's resolution straight away.
"""

import itertools
from collections.abc import Iterator, Sequence

import torch
from monai.data.utils import compute_importance_map
from torch import Tensor

from recipes.volumes.config import Inference
from recipes.volumes.data.preprocessing import Grid, Volume, cut, sample_axis
from recipes.volumes.performance import Predict

_PLANES_PER_CHUNK = 8


def window_starts(side: int, window: int, overlap: float) -> list[int]:
    """Return the offsets along one axis. The last ends at the edge. A short axis is centred."""
    if side <= window:
        return [-((window - side) // 2)]
    return [*range(0, side - window, max(int(window * (1 - overlap)), 1)), side - window]


def logit_slabs(
    predict: Predict, volume: Volume, window: Sequence[int], config: Inference, device: torch.device
) -> Iterator[Tensor]:
    """Yield the averaged logits `[outputs, planes, y, z]`, in consecutive slabs."""
    shape = volume.image.shape[1:]
    axes = list(zip(shape, window, strict=True))
    rows, *others = (window_starts(side, length, config.overlap) for side, length in axes)
    mode = "gaussian" if config.blend == "gaussian" else "constant"
    weight = compute_importance_map(tuple(window), mode, device=device)
    padded = [max(side, length) for side, length in axes]
    corners = list(itertools.product(*others))
    top, left = corners[0]
    # This holds the weighted logits, with the sum of the weights as a last channel.
    total: Tensor | None = None

    for row, next_row in zip(rows, [*rows[1:], shape[0]], strict=True):
        for first in range(0, len(corners), config.batch_size):
            batch = corners[first : first + config.batch_size]
            windows = [cut(volume.image, (row, *yz), window, volume.background) for yz in batch]
            logits = _mirrored(predict, torch.stack(windows).to(device), config.mirror_axes)
            if total is None:
                total = logits.new_zeros(logits.shape[1] + 1, window[0], *padded[1:])
            for (y, z), window_logits in zip(batch, logits, strict=True):
                place = total.narrow(2, y - top, window[1]).narrow(3, z - left, window[2])
                place[:-1] += window_logits * weight
                place[-1] += weight
        assert total is not None
        done = total[:, max(-row, 0) : next_row - row]
        done = done.narrow(2, -top, shape[1]).narrow(3, -left, shape[2])
        yield done[:-1] / done[-1]
        total = total.roll(row - next_row, 1)
        total[:, row - next_row :] = 0


def _mirrored(predict: Predict, windows: Tensor, axes: Sequence[int]) -> Tensor:
    """Return the mean logits over every combination of flips along `axes`."""
    choices = itertools.product(*([[], [axis + 2]] for axis in set(axes)))
    flips = [list(itertools.chain(*choice)) for choice in choices]
    total = predict(windows).float()
    for dims in flips[1:]:
        total = total + predict(windows.flip(dims)).flip(dims)
    return total / len(flips)


def planes_on_scan(
    slabs: Iterator[Tensor], background: Tensor, volume: Volume, grid: Grid
) -> Iterator[Tensor]:
    """Yield the logits `[outputs, y, z]` of each plane of the scan, with `background` if cropped.

    Models with different spacings and windows meet on the scan's grid, one plane at a time.
    """
    # These are the box of the scan that `volume` covers, and its voxels' coordinates in `volume`.
    box, positions = [], []
    for axis, span in enumerate(volume.box):
        wanted, last = grid.scan_positions(axis) - span.start, span.stop - span.start - 1
        box.append(slice(int((wanted < -0.5).sum()), int((wanted <= last + 0.5).sum())))
        positions.append(wanted[box[-1]].clamp(0, last))
    (rows, *across), inner = box, _interpolated(slabs, positions)
    for row in range(grid.scan_shape[0]):
        plane = background.view(-1, 1, 1).repeat(1, *grid.scan_shape[1:])
        if rows.start <= row < rows.stop:
            plane[:, *across] = next(inner)
        yield plane


def _interpolated(slabs: Iterator[Tensor], positions: Sequence[Tensor]) -> Iterator[Tensor]:
    """Interpolate the logits at `positions` along each axis, and yield them plane by plane."""
    end, previous = 0, None
    remaining, *across = positions
    for slab in slabs:
        end += slab.shape[1]
        # A voxel may lie between the last plane of one slab and the first of the next.
        slab = slab if previous is None else torch.cat([previous, slab], 1)
        ready, remaining = remaining[remaining <= end - 1], remaining[remaining > end - 1]
        for chunk in ready.split(_PLANES_PER_CHUNK):
            logits = sample_axis(slab, 1, chunk - (end - slab.shape[1]))
            for dim, along in enumerate(across, 2):
                logits = sample_axis(logits, dim, along)
            yield from logits.unbind(1)
        previous = slab[:, -1:].clone()

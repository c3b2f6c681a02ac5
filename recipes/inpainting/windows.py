"""Filling an image of any size with a network that sees only a window of it."""

import itertools
import math
from collections.abc import Callable, Iterator

import cv2
import numpy as np

from recipes.inpainting.structure.maps import hide, resize_known, resize_touched

Fill = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""A function of an image and its hole. `fill_in_windows` gives it sides that divide by 8."""
Box = tuple[slice, slice]
_SMALLEST_SIDE = 32


def fill_in_windows(fill: Fill, rgb: np.ndarray, hole: np.ndarray, side: int) -> np.ndarray:
    """Fill each hole at the finest scale at which a window of `side` sees well past it.

    So a scratch is filled at full resolution, in pieces, and a wide hole at once, from a smaller
    copy of the image.
    """
    result, hole = hide(rgb, hole), hole.copy()
    if max(hole.shape) <= side:
        return np.where(hole[..., None], _fill_padded(fill, result, hole), result)
    for factor, wanted in _by_scale(hole, deepest=side // 4):
        size = [math.ceil(length / factor) for length in hole.shape]
        small, small_hole = resize_known(result, hole, *size)
        pending = resize_touched(wanted, *size)
        _fill_pending(fill, small, small_hole.copy(), pending, side)
        if factor > 1:
            small = cv2.resize(small, hole.shape[::-1], interpolation=cv2.INTER_CUBIC)
        np.copyto(result, small, where=wanted[..., None])
        hole &= ~wanted
    return result


def fill_wide_holes(
    fill: Fill, rgb: np.ndarray, hole: np.ndarray, side: int, least_depth: int, most_pixels: int
) -> tuple[np.ndarray, np.ndarray]:
    """Fill each wide hole at once, from a window around it. Returns the image and the other holes.

    Args:
        fill: Takes a window of any shape, reduced to at most `most_pixels`.
        rgb: The image.
        hole: Its holes.
        side: The side for `fill_in_windows`. A hole that it would fill more finely is left.
        least_depth: A hole is wide if it reaches further than this from the known pixels.
        most_pixels: The largest window that `fill` takes.
    """
    result, remaining = hide(rgb, hole), hole.copy()
    _, labels, stats, _ = cv2.connectedComponentsWithStats(hole.view(np.uint8))
    depth = cv2.distanceTransform(hole.view(np.uint8), cv2.DIST_C, 3)
    pending = set(np.unique(labels[depth > least_depth]).tolist())
    for label in sorted(pending, key=lambda label: -stats[label, cv2.CC_STAT_AREA]):
        if label not in pending:
            continue
        x, y, width, height = stats[label, :4].tolist()
        extent = max(2 * width, 2 * height, side)
        rows, _ = _around(slice(y, y + height), extent, 0, hole.shape[0])
        columns, _ = _around(slice(x, x + width), extent, 0, hole.shape[1])
        window = rows, columns
        inside = labels[window]
        reduction = max(math.sqrt(inside.size / most_pixels), 1)
        if reduction > math.ceil(depth[window][inside == label].max() / (side // 4)):
            continue
        size = [int(length / reduction) for length in inside.shape]
        filled = fill(*resize_known(result[window], remaining[window], *size))
        filled = cv2.resize(filled, inside.shape[::-1], interpolation=cv2.INTER_CUBIC)
        # Other wide holes that lie wholly in the window are done too.
        areas = np.bincount(inside.ravel(), minlength=len(stats))
        done = [other for other in pending if areas[other] == stats[other, cv2.CC_STAT_AREA]]
        kept = np.isin(inside, done)
        result[window][kept], remaining[window][kept] = filled[kept], False
        pending.difference_update(done)
    return result, remaining


def _by_scale(hole: np.ndarray, deepest: int) -> Iterator[tuple[int, np.ndarray]]:
    """Group connected holes by the downscaling that puts known pixels within `deepest`."""
    count, labels = cv2.connectedComponents(hole.view(np.uint8))
    labels = labels.astype(np.int32, copy=False)
    depth = cv2.distanceTransform(hole.view(np.uint8), cv2.DIST_C, 3)
    factors = np.ones(count, np.uint16)
    deep = depth > deepest
    np.maximum.at(factors, labels[deep], np.ceil(depth[deep] / deepest).astype(np.uint16))
    factors[0] = 0
    by_pixel = factors[labels]
    del labels, depth, deep
    for factor in np.unique(factors[1:]).tolist():
        yield factor, by_pixel == factor


def _fill_pending(
    fill: Fill, rgb: np.ndarray, hole: np.ndarray, pending: np.ndarray, side: int
) -> None:
    """Fill `pending` in place. Only a window's middle is kept, and later windows build on it."""
    margin = side // 8
    for tile in _tiles(pending, side - 2 * margin):
        if not pending[tile].any():
            continue
        rows, inner_rows = _around(tile[0], side, margin, hole.shape[0])
        columns, inner_columns = _around(tile[1], side, margin, hole.shape[1])
        window, middle = (rows, columns), (inner_rows, inner_columns)
        filled = _fill_padded(fill, rgb[window], hole[window])
        kept = pending[window][middle]
        rgb[window][middle][kept] = filled[middle][kept]
        hole[window][middle][kept] = False
        kept[:] = False


def _tiles(pending: np.ndarray, longest: int) -> list[Box]:
    """Cut each connected hole's box evenly into pieces no longer than `longest`."""

    def cut(start: int, length: int) -> list[slice]:
        edges = np.linspace(start, start + length, math.ceil(length / longest) + 1).round()
        return [slice(int(low), int(high)) for low, high in itertools.pairwise(edges)]

    boxes = cv2.connectedComponentsWithStats(pending.view(np.uint8))[2][1:, :4].tolist()
    return [tile for x, y, w, h in boxes for tile in itertools.product(cut(y, h), cut(x, w))]


def _around(span: slice, side: int, margin: int, limit: int) -> tuple[slice, slice]:
    """Return a window centred on `span` along one axis, and the part of it that has context."""
    start = max(min((span.start + span.stop - side) // 2, limit - side), 0)
    stop = min(start + side, limit)
    middle = slice(margin * (start > 0), stop - start - margin * (stop < limit))
    return slice(start, stop), middle


def _fill_padded(fill: Fill, rgb: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """Mirror the bottom and right edges out to a size that the network takes, as LaMa does."""
    height, width = hole.shape
    extra = [(0, max(-length % 8, _SMALLEST_SIDE - length)) for length in hole.shape]
    filled = fill(np.pad(rgb, [*extra, (0, 0)], "symmetric"), np.pad(hole, extra, "symmetric"))
    return filled[:height, :width]

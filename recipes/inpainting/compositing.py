"""Laying a fill over a photo of any colour mode and depth, with margins around the hole."""

from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from toolkit import require
from toolkit.data import white_of


def check_margins(**margins: int) -> None:
    for name, pixels in margins.items():
        require(pixels >= 0, f"{name} must be 0 or more, not {pixels}")


def grow_hole(hole: np.ndarray, pixels: int) -> np.ndarray:
    """Return a copy of `hole` that also has every pixel within a distance of `pixels`.

    Args:
        hole: A bool array, `[height, width]`, that is true in the hole.
        pixels: How far to grow it. 0 changes nothing.
    """
    check_margins(pixels=pixels)
    grown = np.array(hole, bool, order="C")
    if pixels and grown.any():
        box = _box_around(grown, pixels)
        grown[box] = _distance_to(grown[box]) <= pixels
    return grown


def feathered(hole: np.ndarray, pixels: int) -> np.ndarray:
    """Return a fill's uint8 opacity: 255 in the hole, fading to 0 over the `pixels` around it."""
    opacity = hole * np.uint8(255)
    if pixels and hole.any():
        box = _box_around(hole, pixels)
        distance = _distance_to(hole[box])
        opacity[box] = np.ceil(255 * (1 - distance / (pixels + 1))).clip(0) * (distance <= pixels)
    return opacity


def _box_around(hole: np.ndarray, margin: int) -> tuple[slice, ...]:
    spans = (np.flatnonzero(hole.any(axis)).tolist() for axis in (1, 0))
    return tuple(slice(max(span[0] - margin, 0), span[-1] + margin + 1) for span in spans)


def _distance_to(hole: np.ndarray) -> np.ndarray:
    return cv2.distanceTransform((~hole).astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)


class Patch(NamedTuple):
    """A fill to lay over a photo. Both arrays are uint8, of the photo's height and width."""

    rgb: np.ndarray
    opacity: np.ndarray
    gain: float = 1
    """How much brighter `rgb` is than the photo."""


def alpha_of(image: Image.Image) -> np.ndarray | None:
    return np.asarray(image.getchannel("A")) if image.mode in ("LA", "RGBA") else None


def nearest_known(values: np.ndarray, unknown: np.ndarray) -> np.ndarray:
    """Return the value of the nearest known pixel for each of the `unknown` ones."""
    box = _box_around(unknown, 1)
    values, unknown = values[box], unknown[box]
    _, nearest = cv2.distanceTransformWithLabels(
        unknown.astype(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
    )
    return values[~unknown][nearest[unknown] - 1]


def composite(image: Image.Image, patch: Patch) -> Image.Image:
    """Lay `patch` over `image`, perhaps in place. A palette becomes colour.

    Alpha continues into the hole from its edge, so an object on a clear background goes too.
    """
    covered = patch.opacity > 0
    if not covered.any():
        return image
    if image.mode in ("1", "P"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    if image.mode.startswith(("I", "F")):
        result = Image.fromarray(composite_deep(np.array(image), patch))
        result.info = image.info
        return result
    fill = Image.fromarray(patch.rgb).point(lambda level: level / patch.gain).convert(image.mode)
    if (alpha := alpha_of(image)) is not None:
        alpha = alpha.copy()
        alpha[covered] = nearest_known(alpha, covered)
        fill.putalpha(Image.fromarray(alpha))
    image.paste(fill, mask=Image.fromarray(patch.opacity))
    return image


def composite_deep(pixels: np.ndarray, patch: Patch) -> np.ndarray:
    """Do what `composite` does, in place, to grey or RGB `pixels` of over 8 bits."""
    channels, covered = np.atleast_3d(pixels), patch.opacity > 0
    if not covered.any():
        return pixels
    colours = 1 if channels.shape[2] < 3 else 3
    levels = np.asarray(Image.fromarray(patch.rgb).convert("L")) if colours == 1 else patch.rgb
    fill = np.atleast_3d(levels)[covered] * (white_of(channels[..., :colours]) / 255 / patch.gain)
    if channels.shape[2] > colours:
        fill = np.hstack([fill, nearest_known(channels[..., colours:], covered)])
    share = patch.opacity[covered, None] / 255
    # A float scan may mark what is missing with NaN.
    mixed = np.nan_to_num(channels[covered]) * (1 - share) + fill * share
    is_float = pixels.dtype.kind == "f"
    channels[covered] = mixed if is_float else mixed.round().clip(0, np.iinfo(pixels.dtype).max)
    return pixels

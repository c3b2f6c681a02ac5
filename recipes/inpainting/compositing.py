"""Laying a fill over a photo of any colour mode and depth, with margins around the hole."""

from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from toolkit import require
from toolkit.data import white_level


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


def composite(image: Image.Image, patch: Patch) -> Image.Image:
    """Lay `patch` over `image`, perhaps in place. A palette becomes colour, and alpha is kept."""
    if not patch.opacity.any():
        return image
    has_colour_key = "transparency" in image.info and image.mode in ("L", "RGB")
    if has_colour_key or image.mode in ("1", "P", "PA"):
        is_grey = image.mode in ("1", "L")
        image = image.convert(("L" if is_grey else "RGB") + "A" * image.has_transparency_data)
    if image.mode.startswith(("I", "F")):
        result = Image.fromarray(composite_deep(np.array(image), patch, white_level(image)))
        result.info = image.info
        return result
    fill = Image.fromarray(patch.rgb).convert(image.mode)
    if image.mode in ("LA", "RGBA"):
        fill.putalpha(image.getchannel("A"))
    image.paste(fill, mask=Image.fromarray(patch.opacity))
    return image


def composite_deep(pixels: np.ndarray, patch: Patch, white: float) -> np.ndarray:
    """Lay `patch` over grey or RGB `pixels` of over 8 bits, in place. Alpha is kept."""
    channels, covered = np.atleast_3d(pixels), patch.opacity > 0
    is_grey = channels.shape[2] < 3
    colours = channels[..., : 1 if is_grey else 3]
    fill = np.asarray(Image.fromarray(patch.rgb).convert("L")) if is_grey else patch.rgb
    share = patch.opacity[covered, None] / np.float32(255)
    # A float scan may mark what is missing with NaN.
    mixed = np.nan_to_num(colours[covered]) * (1 - share)
    mixed += np.atleast_3d(fill)[covered] * share * (white / 255)
    colours[covered] = mixed if pixels.dtype.kind == "f" else mixed.round()
    return pixels

"""Putting a fill into a photo of any colour mode and depth, without disturbing the rest of it."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from toolkit.data import white_level


class Patch(NamedTuple):
    """What to lay over a photo. Both arrays are uint8, of the photo's height and width."""

    rgb: np.ndarray
    opacity: np.ndarray


def composite(image: Image.Image, patch: Patch) -> Image.Image:
    """`image` under `patch`; it may change in place. A palette gives way to colour; alpha stays."""
    if not patch.opacity.any():
        return image
    if image.mode in ("1", "P", "PA") or (
        "transparency" in image.info and image.mode in ("L", "RGB")
    ):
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
    """The same, in place, for grey or RGB `pixels` of over 8 bits, with or without alpha."""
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

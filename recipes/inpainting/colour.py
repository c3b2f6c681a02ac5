"""Colour that a file states without an ICC profile, restated so that other formats can hold it."""

import re
import struct
from contextlib import suppress
from typing import Any

import imagecodecs
import numpy as np
from PIL import Image
from PIL.ExifTags import IFD, Base, Interop

from recipes.inpainting.metadata import DAMAGE

_D65 = (0.3127, 0.329)
_SRGB = (*_D65, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
_ADOBE_RGB = (*_D65, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06)
# The x and y of white, red, green and blue, by their code in ITU-T H.273. 2 is "unspecified".
_PRIMARIES = {
    1: _SRGB,
    2: _SRGB,
    5: (*_D65, 0.64, 0.33, 0.29, 0.6, 0.15, 0.06),
    6: (*_D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07),
    9: (*_D65, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
    12: (*_D65, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
}
# The exponent of each transfer function, by its code. None is sRGB's curve, which viewers also use
# for the video standards' curves. No ICC profile of this kind describes HDR's PQ and HLG.
_GAMMAS = dict.fromkeys((1, 2, 6, 13, 14, 15)) | {4: 2.2, 5: 2.8, 8: 1.0}


def stated_colour(image: Image.Image, exif: Image.Exif, head: bytes) -> dict[str, Any]:
    """Return the colour space as an `icc_profile`, as PNG's `colour_chunks`, or as both.

    Args:
        image: The photo.
        exif: Its EXIF data.
        head: The start of its file, for the tags that Pillow does not read.
    """
    info, chunks = image.info, {}
    if "srgb" in info:
        chunks[b"sRGB"] = bytes([info["srgb"]])
    if info.get("gamma"):
        chunks[b"gAMA"] = struct.pack(">I", round(info["gamma"] * 1e5))
    if "chromaticity" in info:
        chunks[b"cHRM"] = struct.pack(">8I", *(round(x * 1e5) for x in info["chromaticity"]))
    codes = _code_points(image, head)
    if codes and (image.format == "PNG" or codes[0] > 2 or _GAMMAS.get(codes[1], 1)):
        # This is full-range RGB, in which "unspecified" is sRGB.
        chunks[b"cICP"] = bytes(
            [{2: 1}.get(codes[0], codes[0]), {2: 13}.get(codes[1], codes[1]), 0, 1]
        )
    profile = info.get("icc_profile") or _equivalent_profile(image, exif, codes)
    found = {"icc_profile": profile, "colour_chunks": chunks}
    return {key: value for key, value in found.items() if value}


def needs_png(info: dict[Any, Any]) -> bool:
    """Tell whether the colour space is one, such as HDR's, that only PNG's chunks state."""
    primaries, transfer = info.get("colour_chunks", {}).get(b"cICP", (1, 13))[:2]
    return primaries not in _PRIMARIES or transfer not in _GAMMAS


def _code_points(image: Image.Image, head: bytes) -> tuple[int, int] | None:
    """Return the H.273 codes of the primaries and the transfer function, if the file has them."""
    if nclx := image.info.get("nclx_profile"):
        return nclx["color_primaries"], nclx["transfer_characteristics"]
    is_avif = image.format == "AVIF" and not image.info.get("icc_profile")
    box = rb"colrnclx\0(.)\0(.)" if is_avif else rb"\0\0\0\x04cICP(.)(.)"
    if (is_avif or image.format == "PNG") and (found := re.search(box, head, re.DOTALL)):
        return ord(found[1]), ord(found[2])
    return None


def _equivalent_profile(
    image: Image.Image, exif: Image.Exif, codes: tuple[int, int] | None
) -> bytes | None:
    """Build an ICC profile for the stated colour space. None stands for sRGB, or for no answer."""
    points, gamma = _SRGB, None
    if codes:
        if codes[0] not in _PRIMARIES or codes[1] not in _GAMMAS:
            return None
        points, gamma = _PRIMARIES[codes[0]], _GAMMAS[codes[1]]
    elif _is_adobe_rgb(exif):
        points, gamma = _ADOBE_RGB, 563 / 256
    elif "srgb" not in image.info:
        points, gamma = image.info.get("chromaticity", _SRGB), image.info.get("gamma")
        gamma = 1 / gamma if gamma else None
    # PNG's writers state sRGB as a gamma of 2.2.
    is_srgb = np.allclose(points, _SRGB, atol=1e-3) and abs((gamma or 2.2) - 2.2) < 0.01
    if is_srgb or min(points[1::2]) <= 0:
        return None
    levels = np.linspace(0, 1, 1024, dtype=np.float32)
    srgb = np.where(levels > 0.04045, ((levels + 0.055) / 1.055) ** 2.4, levels / 12.92)
    curve: dict[str, Any] = {"gamma": gamma} if gamma else {"transferfunction": srgb}
    if Image.getmodebase(image.mode) == "L":
        return imagecodecs.cms_profile("gray", whitepoint=points[:2], **curve)
    return imagecodecs.cms_profile("rgb", whitepoint=points[:2], primaries=points[2:], **curve)


def _is_adobe_rgb(exif: Image.Exif) -> bool:
    """Tell whether a camera marked the photo as Adobe RGB, which it does without a profile."""
    with suppress(*DAMAGE):
        if exif.get_ifd(IFD.Exif).get(Base.ColorSpace) == 2:
            return True
        return exif.get_ifd(IFD.Interop).get(Interop.InteropIndex) == "R03"
    return False

"""TIFF files of more than 8 bits, many of which Pillow reads wrongly or not at all."""

import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np
import tifffile
from einops import rearrange
from PIL import ExifTags, Image

MAX_PIXELS = 128_000_000
_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_DESCRIPTIVE_TAGS = (
    "ImageDescription",
    "Make",
    "Model",
    "Software",
    "DateTime",
    "Artist",
    "Copyright",
)
_KINDS = tifffile.PHOTOMETRIC
_UNITS_PER_INCH: dict[int, float] = {tifffile.RESUNIT.INCH: 1, tifffile.RESUNIT.CENTIMETER: 2.54}


def white_of(pixels: np.ndarray) -> int:
    """Return the value of white in `pixels`. Floats record none, so their typical value decides."""
    if pixels.dtype.kind != "f":
        return 65535 if pixels.max(initial=0) < 2**17 else int(np.iinfo(pixels.dtype).max)
    lit = pixels[pixels > 0]
    typical = np.median(lit) if lit.size else 0
    return 1 if typical <= 2 else 255 if typical <= 256 else 65535


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Return a view of `pixels`, turned and mirrored as their EXIF `orientation` says."""
    # Orientations 5 to 8 are 1 to 4 with the axes swapped.
    pixels = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    return np.flip(pixels, [(), (1,), (0, 1), (0,)][(orientation - 1) % 4])


def read_deep_tiff(path: str | Path) -> np.ndarray | None:
    """Read a TIFF's upright `[height, width(, channels)]` pixels, at their full depth.

    None for any other file, and for a TIFF of 8 bits or fewer.
    """
    with Path(path).open("rb") as file:
        decoded = _decode(file)
    return decoded[0] if decoded else None


def open_deep_tiff(file: BinaryIO) -> Image.Image | None:
    """Open a deep TIFF as a Pillow image with its metadata. Colour is cut to Pillow's 8 bits."""
    decoded = _decode(file)
    if not decoded:
        return None
    pixels, metadata = decoded
    if pixels.ndim == 2 and pixels.dtype != np.uint16:
        fits_integers = pixels.dtype.kind != "f" and white_of(pixels) == 65535
        scale = 1 if fits_integers or pixels.dtype.kind == "f" else 1 / white_of(pixels)
        pixels = pixels.astype(np.int32) if fits_integers else (pixels * scale).astype(np.float32)
    elif pixels.ndim == 3 and pixels.dtype == np.uint16:
        pixels = (pixels >> 8).astype(np.uint8)
    elif pixels.ndim == 3:
        scaled = np.nan_to_num(pixels * np.float32(255 / white_of(pixels[..., :3])))
        pixels = scaled.round().clip(0, 255).astype(np.uint8)
    image = Image.fromarray(np.ascontiguousarray(pixels))
    image.info.update(metadata)
    return image


def _decode(file: BinaryIO) -> tuple[np.ndarray, dict] | None:
    is_tiff = file.read(4) in _SIGNATURES
    file.seek(0)
    if not is_tiff:
        return None
    try:
        with tifffile.TiffFile(file) as tiff:
            page = tiff.pages.first
            is_plain = page.photometric in (_KINDS.MINISBLACK, _KINDS.MINISWHITE, _KINDS.RGB)
            if not is_plain or np.max(page.bitspersample) <= 8:
                return None
            if page.imagewidth * page.imagelength * page.imagedepth > MAX_PIXELS:
                raise Image.DecompressionBombError
            return _pixels(page), _metadata(page)
    except (ArithmeticError, LookupError, TypeError, struct.error) as error:
        raise ValueError(f"it is a damaged TIFF ({error})") from None
    finally:
        file.seek(0)


def _pixels(page: tifffile.TiffPage) -> np.ndarray:
    if page.samplesperpixel > 8:
        raise ValueError(f"it has {page.samplesperpixel} channels")
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    pixels = rearrange(planes, "planes height width samples -> height width (planes samples)")
    colours = 3 if page.photometric == _KINDS.RGB else 1
    has_alpha = bool(page.extrasamples) and page.extrasamples[0] != tifffile.EXTRASAMPLE.UNSPECIFIED
    pixels = pixels[..., : colours + has_alpha]
    if pixels.dtype == np.uint16 and page.bitspersample < 16:
        pixels = (pixels * (65535 / (2**page.bitspersample - 1))).round().astype(np.uint16)
    if page.photometric == _KINDS.MINISWHITE:
        pixels[..., 0] = white_of(pixels) - pixels[..., 0]
    if has_alpha and page.extrasamples[0] == tifffile.EXTRASAMPLE.ASSOCALPHA:
        opaque = white_of(pixels)
        straight = pixels[..., :-1] / np.where(pixels[..., -1:], pixels[..., -1:] / opaque, 1)
        is_float = pixels.dtype.kind == "f"
        pixels[..., :-1] = straight if is_float else straight.round().clip(0, opaque)
    pixels = upright(pixels, int(page.tags.valueof("Orientation") or 1))
    return np.ascontiguousarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _metadata(page: tifffile.TiffPage) -> dict:
    """Return a page's metadata, under the keys that Pillow uses."""
    exif = Image.Exif()
    for name in _DESCRIPTIVE_TAGS:
        if isinstance(text := page.tags.valueof(name), str):
            exif[ExifTags.Base[name]] = text
    per_inch = _UNITS_PER_INCH.get(page.resolutionunit) if "XResolution" in page.tags else None
    found = {
        "exif": len(exif) and exif.tobytes(),
        "icc_profile": page.tags.valueof("InterColorProfile"),
        "xmp": page.tags.valueof("XMP"),
        "dpi": per_inch and tuple(per_inch * count for count in page.resolution),
    }
    return {key: value for key, value in found.items() if value}

"""Writing a filled photo to a file, with its bit depth and its metadata."""

import io
import struct
import warnings
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import numpy as np
import tifffile
import tifftools
from PIL import ExifTags, Image, PngImagePlugin, TiffImagePlugin
from PIL.ExifTags import IFD, Base
from tifftools import Datatype, Tag

from recipes.inpainting.compositing import Patch, composite, composite_deep
from toolkit import UserError, files, logger, require
from toolkit.data import read_deep_tiff, to_rgb, upright, white_of

FORMATS = {".png": "PNG", ".tif": "TIFF", ".tiff": "TIFF", ".webp": "WEBP", ".bmp": "BMP"}
FORMATS |= {".jpg": "JPEG", ".jpeg": "JPEG", ".jfif": "JPEG"}
"""Pillow's name for each suffix."""
_OPTIONS: dict[str, dict[str, Any]] = {
    "PNG": {"compress_level": 3},
    "WEBP": {"lossless": True, "exact": True},
    "JPEG": {"quality": 95, "subsampling": 0},
}
_MODES = {
    "PNG": ("L", "LA", "RGB", "RGBA", "I;16", "I;16B", "P", "1"),
    "WEBP": ("RGB", "RGBA"),
    "BMP": ("L", "RGB", "P", "1"),
    "JPEG": ("L", "RGB", "CMYK"),
}
# The other tags say how the source's pixels are stored, or hold a thumbnail of the unfilled photo.
_DESCRIPTIVE_TAGS = {
    *(Base.DocumentName, Base.ImageDescription, Base.PageName, Base.Artist, Base.Copyright),
    *(Base.Make, Base.Model, Base.Software, Base.ProcessingSoftware, Base.HostComputer),
    *(Base.DateTime, Base.DateTimeOriginal, Base.Rating, Base.RatingPercent, IFD.Exif, IFD.GPSInfo),
    *(Base.XPTitle, Base.XPComment, Base.XPAuthor, Base.XPKeywords, Base.XPSubject),
}
# tifffile, ImageJ and OME describe the array's layout in the description, and trust it on reading.
_LAYOUT_DESCRIPTIONS = ('{"shape"', "ImageJ=", "<?xml")
_PNG_KEYWORDS = ("Title", "Author", "Description", "Copyright", "Creation Time", "Comment")
_JPEG_SEGMENT_BYTES = 65500


def format_of(out: Path) -> str:
    """Return Pillow's name for the format that the suffix of `out` asks for."""
    require(out.suffix.lower() in FORMATS, f"{out} must end in one of {', '.join(FORMATS)}")
    return FORMATS[out.suffix.lower()]


def result_suffix(format: str | None, photo: Path) -> str:
    """Return the suffix for `format`. `same` is the photo's, or PNG if that cannot be written."""
    suffix = "." + (format or "png").lower().removeprefix(".")
    if suffix == ".same":
        return photo.suffix if photo.suffix.lower() in FORMATS else ".png"
    require(suffix in FORMATS, f"the format must be png, jpg, tif, webp, bmp or same, not {format}")
    return suffix


def save_result(image: Image.Image, patch: Patch, source: Path, out: Path) -> None:
    """Write `image`, which was read from `source`, under `patch`: losslessly, if `out` can be."""
    kind = format_of(out)
    metadata = _inherited_metadata(image, source, kind)
    may_be_deeper = ("LA", "RGB", "RGBA", "I", "F") if kind == "TIFF" else ("LA", "RGB", "RGBA")
    deep = _read_deep(source, kind) if image.mode in may_be_deeper else None
    try:
        if deep is None:
            content = _encode(composite(image, patch), kind, metadata, source)
        else:
            content = _encode_deep(composite_deep(deep, patch, white_of(deep)), kind, metadata)
        with files.atomic(out) as partial:
            partial.write_bytes(content)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"cannot write {out}: {cause}") from None


def _encode(image: Image.Image, kind: str, metadata: dict[str, Any], source: Path) -> bytes:
    if image.mode not in _MODES.get(kind, [image.mode]):
        if Image.getmodebase(image.mode) != "RGB" or image.mode == "CMYK":
            metadata.pop("icc_profile", None)  # It describes the old channels.
        loses_alpha = image.has_transparency_data and kind != "WEBP"
        if loses_alpha or image.mode not in ("L", "LA", "1", "P"):
            _warn_of_lost_pixels(kind, image.mode, source)
        has_alpha = image.has_transparency_data and kind == "WEBP"
        image = image.convert("RGBA") if has_alpha else Image.fromarray(to_rgb(image))
    file = io.BytesIO()
    if kind == "TIFF":
        for tags in (getattr(image, name, {}) for name in ("tag", "tag_v2")):
            tags.pop(ExifTags.IFD.GPSInfo, None)  # Pillow would copy this offset into the source.
        image.save(file, kind, compression="tiff_adobe_deflate")
        return _tiff_with(metadata, file)
    image.save(file, kind, **_OPTIONS.get(kind, {}), **metadata)
    return file.getvalue()


def _warn_of_lost_pixels(kind: str, mode: str, source: Path) -> None:
    logger.warning(f"{kind} cannot hold the {mode} pixels of {source}; a .tif output would")


def _encode_deep(pixels: np.ndarray, kind: str, metadata: dict[str, Any]) -> bytes:
    """Encode pixels that have more bits than Pillow can hold."""
    file, channels = io.BytesIO(), np.atleast_3d(pixels).shape[2]
    if kind == "TIFF":
        layout: dict[str, Any] = {"photometric": "rgb" if channels > 2 else "minisblack"}
        layout["extrasamples"] = ["unassalpha"] * (channels in (2, 4))
        tifffile.imwrite(file, pixels, compression="zlib", metadata=None, software=False, **layout)
        return _tiff_with(metadata, file)
    bgr = pixels[..., [2, 1, 0, 3][:channels] if channels > 2 else [0, 0, 0, 1]]
    png = cv2.imencode(".png", bgr)[1].tobytes()
    # Metadata is the chunks between a PNG's header and its pixels. Take those of a one-pixel file.
    Image.new("RGB", (1, 1)).save(file, kind, **metadata)
    header, stub = 33, file.getvalue()
    return png[:header] + stub[header : stub.rindex(b"IDAT") - 4] + png[header:]


def _tiff_with(metadata: dict[str, Any], file: io.BytesIO) -> bytes:
    """Add the metadata afterwards, since neither encoder can write EXIF's nested tags."""
    tiff = tifftools.read_tiff(file)
    tags = tiff["ifds"][0]["tags"]
    if exif := metadata.get("exif", b"").removeprefix(b"Exif\0\0"):
        tags |= tifftools.read_tiff(io.BytesIO(exif))["ifds"][0]["tags"]
    if profile := metadata.get("icc_profile"):
        tags[Tag.ICCProfile.value] = {"datatype": Datatype.UNDEFINED, "data": profile}
    if xmp := metadata.get("xmp"):
        tags[Tag.XMLPacket.value] = {"datatype": Datatype.BYTE, "data": list(xmp)}
    tifftools.write_tiff(tiff, merged := io.BytesIO())
    return merged.getvalue()


def _read_deep(source: Path, kind: str) -> np.ndarray | None:
    """Read the upright pixels of a file of over 8 bits, if the format `kind` can hold them."""
    if kind not in ("PNG", "TIFF"):
        return None
    pixels = read_deep_tiff(source)
    if pixels is None:
        return _read_16_bit_png(source)
    if kind == "PNG" and pixels.dtype != np.uint16:
        _warn_of_lost_pixels(kind, str(pixels.dtype), source)
        return None
    return pixels


def _read_16_bit_png(source: Path) -> np.ndarray | None:
    with Image.open(source) as image:
        if image.format != "PNG" or ";16" not in str(image.tile[0].args):
            return None
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    pixels = cv2.imdecode(np.fromfile(source, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None or pixels.ndim < 3:
        return None
    return upright(pixels[..., [2, 1, 0, 3][: pixels.shape[2]]], orientation).copy()


def _inherited_metadata(image: Image.Image, source: Path, kind: str) -> dict[str, Any]:
    """Return the metadata of `source`, opened as `image`, as Pillow's `save` options for `kind`."""
    options = {key: image.info[key] for key in ("icc_profile", "xmp", "dpi") if image.info.get(key)}
    if not min(options.get("dpi", [0])) > 1:  # Pillow reports 1 for a TIFF that has none.
        options.pop("dpi", None)
    try:
        with warnings.catch_warnings(action="ignore"), source.open("rb") as file:
            options |= _exif_option(_read_exif(file, image), options.get("dpi"))
    except (OSError, SyntaxError, ValueError, TypeError, KeyError, struct.error):
        logger.warning(f"the EXIF data of {source} is damaged, and is left out")
    for key in ("exif", "xmp") if kind == "JPEG" else ():
        if len(options.get(key, b"")) > _JPEG_SEGMENT_BYTES:
            logger.warning(f"the {key.upper()} data of {source} is too long for a JPEG file")
            del options[key]
    if kind == "PNG":
        texts = {key: image.info[key] for key in _PNG_KEYWORDS if key in image.info}
        if "xmp" in options:
            texts["XML:com.adobe.xmp"] = options["xmp"]
        options["pnginfo"] = PngImagePlugin.PngInfo()
        for key, text in texts.items():
            options["pnginfo"].add_itxt(key, text)
    return options


def _read_exif(file: BinaryIO, image: Image.Image) -> Image.Exif:
    """Read EXIF from the file, since turning an image upright rewrites its copy with some loss."""
    exif = Image.Exif()
    if file.read(4) in TiffImagePlugin.PREFIXES:
        file.seek(0)
        exif.load_from_fp(file)
    elif image.info.get("exif"):
        exif = Image.open(file).getexif()
    return exif


def _exif_option(exif: Image.Exif, dpi: tuple[float, float] | None) -> dict[str, bytes]:
    for tag in set(exif) - _DESCRIPTIVE_TAGS:
        del exif[tag]
    if str(exif.get(Base.ImageDescription)).startswith(_LAYOUT_DESCRIPTIONS):
        del exif[Base.ImageDescription]
    for tag, value in dict(exif).items():
        if isinstance(value, str) and not value.isascii():
            exif[tag] = value.encode("latin-1")  # Pillow would write © as a question mark.
    if dpi:
        inches = 2
        exif.update({Base.XResolution: dpi[0], Base.YResolution: dpi[1]})
        exif[Base.ResolutionUnit] = inches
    return {"exif": exif.tobytes()} if exif else {}

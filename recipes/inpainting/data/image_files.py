"""Writing a filled photo to a file, with its depth and its metadata."""

import io
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import tifffile
import tifftools
from PIL import ExifTags, Image
from tifftools import Datatype, Tag

from recipes.inpainting.compositing import Patch, composite, composite_deep
from recipes.inpainting.data.formats import format_of
from recipes.inpainting.data.metadata import inherited_metadata
from toolkit import UserError, files, logger
from toolkit.data import read_deep_tiff, to_rgb, upright, white_of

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


def save_result(image: Image.Image, patch: Patch, source: Path, out: Path) -> None:
    """Write `image`, which was read from `source`, under `patch`: losslessly, if `out` can be."""
    kind = format_of(out)
    metadata = inherited_metadata(image, source, kind)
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
        if image.mode not in ("L", "LA", "1", "P") or (
            image.has_transparency_data and kind != "WEBP"
        ):
            logger.warning(
                f"{kind} cannot hold the {image.mode} pixels of {source}; a .tif output would"
            )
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


def _encode_deep(pixels: np.ndarray, kind: str, metadata: dict[str, Any]) -> bytes:
    """Pixels of more bits than Pillow can hold."""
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
    """The upright pixels of a file of over 8 bits, if the format `kind` can hold them."""
    if kind not in ("PNG", "TIFF"):
        return None
    pixels = read_deep_tiff(source)
    if pixels is None:
        return _read_16_bit_png(source)
    if kind == "PNG" and pixels.dtype != np.uint16:
        logger.warning(
            f"PNG cannot hold the {pixels.dtype} pixels of {source}; a .tif output would"
        )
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

"""Writing a photo to a file, with as much of its depth and metadata as the format holds."""

import io
import struct
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile
import tifftools
from PIL import Image, PngImagePlugin
from PIL.ExifTags import Base
from tifftools import Datatype, Tag

from recipes.inpainting.colour import needs_png
from recipes.inpainting.metadata import TEXT_KEYWORDS, resolution_tags
from toolkit import UserError, files, require
from toolkit.data import to_rgb

FORMATS = {".png": "PNG", ".tif": "TIFF", ".tiff": "TIFF", ".webp": "WEBP", ".bmp": "BMP"}
FORMATS |= {".jpg": "JPEG", ".jpeg": "JPEG", ".jfif": "JPEG"}
"""Pillow's name for each suffix."""
_OPTIONS: dict[str, dict[str, Any]] = {
    "PNG": {"compress_level": 3},
    "WEBP": {"lossless": True, "exact": True},
    "JPEG": {"quality": 95, "subsampling": 0},
}
_MODES = {
    "PNG": ("L", "LA", "RGB", "RGBA", "P", "1"),
    "WEBP": ("RGB", "RGBA"),
    "BMP": ("L", "RGB", "P", "1"),
    "JPEG": ("L", "RGB", "CMYK"),
}
# The name of each kind of metadata, and the formats that hold it.
_HOLDERS = {
    "icc_profile": ("the colour profile", ("PNG", "TIFF", "WEBP", "JPEG")),
    "exif": ("EXIF", ("PNG", "TIFF", "WEBP", "JPEG")),
    "xmp": ("XMP", ("PNG", "TIFF", "WEBP", "JPEG")),
    "iptc": ("IPTC", ("TIFF", "JPEG")),
    **{key: (f"the {key} text", ("PNG",)) for key in TEXT_KEYWORDS},
    "Comment": ("the comment", ("PNG", "JPEG")),
}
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


def write_photo(
    out: Path, image: Image.Image, deep: np.ndarray | None, info: dict[str, Any]
) -> list[str]:
    """Write the `deep` pixels if they fit the format, else `image`. Returns what is left out."""
    kind, lost = format_of(out), []
    if deep is not None and kind != "TIFF" and (kind, deep.dtype) != ("PNG", np.uint16):
        lost.append(f"more than 8 bits (a .tif holds its {deep.dtype} pixels)")
        deep = None
    if deep is None and image.mode not in _MODES.get(kind, [image.mode]):
        image, changes = _convert(image, _MODES[kind])
        lost += changes
        if image.mode != "L" and info.get("icc_profile", b"")[16:20] not in (b"", b"RGB "):
            lost.append("the colour profile")  # It describes the old channels.
            info = info | {"icc_profile": None}
    if kind != "PNG" and needs_png(info):
        lost.append("the HDR or video colour space (a .png holds it)")
    info = {key: value for key, value in info.items() if value}
    for key, (name, kinds) in _HOLDERS.items():
        is_too_long = kind == "JPEG" and len(info.get(key, "")) > _JPEG_SEGMENT_BYTES
        if key in info and (kind not in kinds or (is_too_long and key != "icc_profile")):
            lost.append(name)
            del info[key]
    try:
        options = _save_options(info, kind)
        content = (
            _encode(image, kind, options) if deep is None else _encode_deep(deep, kind, options)
        )
        with files.atomic(out) as partial:
            partial.write_bytes(content)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"cannot write {out}: {cause}") from None
    return lost


def _convert(image: Image.Image, modes: tuple[str, ...]) -> tuple[Image.Image, list[str]]:
    """Convert `image` to the nearest of `modes`, and name what that loses."""
    if image.has_transparency_data and "RGBA" in modes:
        return image.convert("RGBA"), []
    lost = ["transparency"] * image.has_transparency_data
    if image.mode in ("CMYK", "LAB"):
        lost.append(f"{image.mode} colour (a .tif holds it)")
    is_grey = Image.getmodebase(image.mode) == "L" and "L" in modes
    return Image.fromarray(to_rgb(image)).convert("L" if is_grey else "RGB"), lost


def _encode(image: Image.Image, kind: str, metadata: dict[str, Any]) -> bytes:
    file = io.BytesIO()
    if kind == "TIFF":
        image.save(file, kind, compression="tiff_adobe_deflate")
        return _tiff_with(metadata, file)
    image.save(file, kind, **_OPTIONS.get(kind, {}), **metadata)
    return file.getvalue()


def _encode_deep(pixels: np.ndarray, kind: str, metadata: dict[str, Any]) -> bytes:
    """Encode pixels that have more bits than Pillow can hold."""
    file, channels = io.BytesIO(), np.atleast_3d(pixels).shape[2]
    if kind == "TIFF":
        layout: dict[str, Any] = {"photometric": "rgb" if channels > 2 else "minisblack"}
        layout["extrasamples"] = ["unassalpha"] * (channels in (2, 4))
        tifffile.imwrite(file, pixels, compression="zlib", metadata=None, software=False, **layout)
        return _tiff_with(metadata, file)
    png = bytes(imagecodecs.png_encode(pixels, level=3))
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
    if iptc := metadata.get("iptc"):
        tags[Base.IPTCNAA] = {"datatype": Datatype.UNDEFINED, "data": iptc}
    tifftools.write_tiff(tiff, merged := io.BytesIO())
    return merged.getvalue()


def _save_options(info: dict[str, Any], kind: str) -> dict[str, Any]:
    """Restate a photo's metadata as the options of Pillow's `save`."""
    options = {key: value for key, value in info.items() if key in ("exif", "xmp", "iptc", "dpi")}
    options["icc_profile"] = info.get("icc_profile")  # Without this key, Pillow takes the image's.
    if "dpi" in info and "exif" not in info and kind in ("TIFF", "WEBP"):
        exif = Image.Exif()  # These formats have no other place for the resolution.
        exif.update(resolution_tags(info["dpi"]))
        options["exif"] = exif.tobytes()
    if kind == "JPEG":
        options["comment"] = info.get("Comment")
    if kind == "JPEG" and (iptc := info.get("iptc")):
        # IPTC is resource 0x0404 of Photoshop's APP13 segment.
        block = b"Photoshop 3.0\08BIM\4\4\0\0" + struct.pack(">I", len(iptc)) + iptc
        block += bytes(len(block) % 2)
        options["extra"] = b"\xff\xed" + struct.pack(">H", len(block) + 2) + block
    if kind == "PNG":
        options["pnginfo"] = chunks = PngImagePlugin.PngInfo()
        for name, data in info.get("colour_chunks", {}).items():
            chunks.add(name, data)
        for key in filter(info.get, ("xmp", *TEXT_KEYWORDS)):
            chunks.add_itxt("XML:com.adobe.xmp" if key == "xmp" else key, info[key])
    return options

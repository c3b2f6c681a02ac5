"""What a result inherits from its photo: colour profile, resolution, EXIF, XMP and PNG text."""

import struct
import warnings
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image, PngImagePlugin, TiffImagePlugin
from PIL.ExifTags import IFD, Base

from toolkit import logger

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


def inherited_metadata(image: Image.Image, source: Path, kind: str) -> dict[str, Any]:
    """Pillow's `save` options for the format `kind`. `image` is `source`, opened upright."""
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
    """From the file, since turning an image upright rewrites its copy with some loss."""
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
            exif[tag] = value.encode("latin-1")  # As it was read. Pillow would write © as ?.
    if dpi:
        inches = 2
        exif.update({Base.XResolution: dpi[0], Base.YResolution: dpi[1]})
        exif[Base.ResolutionUnit] = inches
    return {"exif": exif.tobytes()} if exif else {}

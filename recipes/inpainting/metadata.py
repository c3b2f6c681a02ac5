"""The metadata that a filled photo inherits.

Files carry previews, depth maps and unedited copies, which would still show what was removed. So
a tag is kept only if it is listed here as descriptive, and its value is not an encoded file.
"""

import io
import re
import struct
from collections.abc import Collection, Mapping
from typing import Any
from xml.dom import XML_NAMESPACE, XMLNS_NAMESPACE, minidom
from xml.parsers.expat import ExpatError

from PIL import Image
from PIL.ExifTags import GPS, IFD, Base

from toolkit import logger

TEXT_KEYWORDS = ["Title", "Author", "Description", "Copyright", "Creation Time", "Comment"]
TEXT_KEYWORDS += ["Software", "Disclaimer", "Warning", "Source"]
"""The standard keywords of PNG's text chunks."""
DESCRIPTIVE_KEYS = ("exif", "xmp", "iptc", *TEXT_KEYWORDS)
_EXIF_NAMES = """
    DocumentName ImageDescription PageName Artist Copyright Make Model Software ProcessingSoftware
    HostComputer Rating RatingPercent XPTitle XPComment XPAuthor XPKeywords XPSubject UserComment
    DateTime DateTimeOriginal DateTimeDigitized OffsetTime OffsetTimeOriginal OffsetTimeDigitized
    SubsecTime SubsecTimeOriginal SubsecTimeDigitized ExifVersion ColorSpace Gamma ImageUniqueID
    ExposureTime FNumber ExposureProgram ExposureMode ExposureBiasValue ExposureIndex MeteringMode
    ISOSpeedRatings ISOSpeed SensitivityType RecommendedExposureIndex ShutterSpeedValue Flash
    ApertureValue MaxApertureValue BrightnessValue SubjectDistance SubjectDistanceRange LightSource
    FocalLength FocalLengthIn35mmFilm FocalPlaneXResolution FocalPlaneYResolution DigitalZoomRatio
    FocalPlaneResolutionUnit SensingMethod SceneCaptureType CustomRendered WhiteBalance GainControl
    Contrast Saturation Sharpness CameraOwnerName BodySerialNumber LensSpecification LensMake
    LensModel LensSerialNumber
"""
_EXIF_TAGS = {Base[name] for name in _EXIF_NAMES.split()}
# tifffile, ImageJ and OME describe the array's layout in the description, and trust it on reading.
_LAYOUT_DESCRIPTIONS = ('{"shape"', "ImageJ=", "<?xml")
_XMP_SCHEMAS = {
    *(XML_NAMESPACE, "adobe:ns:meta/", "http://www.w3.org/1999/02/22-rdf-syntax-ns#"),
    *("http://purl.org/dc/elements/1.1/", "http://creativecommons.org/ns#"),
    *("http://ns.adobe.com/xap/1.0/", "http://ns.adobe.com/xap/1.0/rights/"),
    *("http://ns.adobe.com/photoshop/1.0/", "http://ns.adobe.com/lightroom/1.0/"),
    *("http://ns.adobe.com/tiff/1.0/", "http://ns.adobe.com/exif/1.0/"),
    *("http://ns.adobe.com/exif/1.0/aux/", "http://cipa.jp/exif/1.0/"),
    *("http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/", "http://iptc.org/std/Iptc4xmpExt/2008-02-29/"),
    *("http://ns.useplus.org/ldf/xmp/1.0/", "http://ns.google.com/photos/1.0/panorama/"),
}
# In those schemas, these hold a picture, or would turn the upright result again.
_XMP_EXCEPTIONS = ("Thumbnails", "MakerNote", "Orientation")
# The start of a JPEG, PNG or TIFF file, or a long run of base64 or hexadecimal.
_ENCODED_FILE = re.compile(rb"\xff\xd8\xff|\x89PNG|II\*\0|MM\0\*|[\w+/]{150}|([\w+/]{60,}+\s+){2}")
DAMAGE = (OSError, SyntaxError, ValueError, TypeError, LookupError, struct.error)


def descriptive_metadata(image: Image.Image, exif: Image.Exif, name: object) -> dict[str, Any]:
    """Return what may be kept of the metadata of `image`, as `dpi` and `DESCRIPTIVE_KEYS`."""
    found = {"Comment": image.info.get("comment")} | image.info
    kept = {key: text for key, text in found.items() if key in TEXT_KEYWORDS and _is_plain(text)}
    if min(image.info.get("dpi") or [0]) > 1:  # Pillow reports 1 for a TIFF that has none.
        kept["dpi"] = image.info["dpi"]
    readers = {
        "exif": lambda: _filter_exif(exif, kept.get("dpi")),
        "xmp": lambda: _filter_xmp(image.info.get("xmp") or b""),
        "iptc": lambda: _filter_iptc(image.info),
    }
    for key, read in readers.items():
        try:
            kept[key] = read()
        except (*DAMAGE, ExpatError, RecursionError):
            logger.warning(f"the {key.upper()} data of {name} is damaged, and is left out")
    return {key: value for key, value in kept.items() if value}


def resolution_tags(dpi: tuple[float, float]) -> dict[int, float]:
    """Return the EXIF tags that state a resolution."""
    inches = 2
    return {Base.XResolution: dpi[0], Base.YResolution: dpi[1], Base.ResolutionUnit: inches}


def _is_plain(value: object) -> bool:
    """Tell whether `value` is text or a few numbers, and so holds no picture."""
    if isinstance(value, str):
        value = value.encode("latin-1", "replace")
    if isinstance(value, bytes):
        # Without its zero bytes, UTF-16 reads as ASCII.
        return not any(map(_ENCODED_FILE.search, (value, value.replace(b"\0", b""))))
    return not isinstance(value, tuple) or len(value) <= 4


def _filter_exif(exif: Image.Exif, dpi: tuple[float, float] | None) -> bytes:
    def listed(tags: Mapping[int, Any], allowed: Collection[int]) -> dict[int, Any]:
        # Pillow would write the © in a string as a question mark.
        return {
            tag: value.encode("latin-1", "replace") if _is_accented(value) else value
            for tag in tags
            if tag in allowed and _is_plain(value := tags[tag])
        }

    kept = Image.Exif()
    kept.update(listed(exif, _EXIF_TAGS))
    if str(exif.get(Base.ImageDescription)).startswith(_LAYOUT_DESCRIPTIONS):
        kept.pop(Base.ImageDescription, None)
    for group, allowed in ((IFD.Exif, _EXIF_TAGS), (IFD.GPSInfo, set(GPS))):
        if tags := listed(exif.get_ifd(group), allowed):
            kept[group] = tags
    if kept and dpi:
        kept.update(resolution_tags(dpi))
    return kept.tobytes() if kept else b""


def _is_accented(value: object) -> bool:
    return isinstance(value, str) and not value.isascii()


def _filter_xmp(packet: bytes | str) -> bytes:
    packet = packet.encode() if isinstance(packet, str) else packet
    if not packet.strip(b"\0 "):
        return b""
    root: Any = minidom.parseString(packet.strip(b"\0 \r\n")).documentElement
    whole = root.toxml()
    _prune(root)
    return packet if root.toxml() == whole and _is_plain(packet) else root.toxml().encode()


def _prune(element: Any) -> None:
    """Remove every attribute and element below `element` that is not descriptive."""

    def is_listed(node: Any) -> bool:
        schema = node.value if node.namespaceURI == XMLNS_NAMESPACE else node.namespaceURI
        return schema in _XMP_SCHEMAS and node.localName not in _XMP_EXCEPTIONS

    for attribute in list(element.attributes.values()):
        if not (is_listed(attribute) and _is_plain(attribute.value)):
            element.removeAttributeNode(attribute)
    for child in list(element.childNodes):
        if child.nodeType == child.ELEMENT_NODE and is_listed(child):
            _prune(child)
        elif child.nodeType == child.ELEMENT_NODE or not _is_plain(child.nodeValue):
            element.removeChild(child)


def _filter_iptc(info: dict[Any, Any]) -> bytes:
    """Return the character set and the captions. Datasets 2:125 and 2:200 on are pictures."""
    block = info.get("iptc") or info.get("photoshop", {}).get(0x0404, b"")
    kept, file = b"", io.BytesIO(block)
    while (header := file.read(5)).startswith(b"\x1c"):
        record, number, length = struct.unpack(">xBBH", header)
        value, is_caption = file.read(length), record == 2 and number < 200 and number != 125
        if (is_caption or (record, number) == (1, 90)) and _is_plain(value):
            kept += header + value
    return kept

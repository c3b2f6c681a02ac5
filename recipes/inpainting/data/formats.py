"""The file formats that a result can have."""

from pathlib import Path

from toolkit import require

FORMATS = {".png": "PNG", ".tif": "TIFF", ".tiff": "TIFF", ".webp": "WEBP", ".bmp": "BMP"}
FORMATS |= {".jpg": "JPEG", ".jpeg": "JPEG", ".jfif": "JPEG"}
"""Pillow's name for each suffix."""


def format_of(out: Path) -> str:
    require(out.suffix.lower() in FORMATS, f"{out} must end in one of {', '.join(FORMATS)}")
    return FORMATS[out.suffix.lower()]


def result_suffix(format: str | None, photo: Path) -> str:
    """The suffix for a user's `format`. `same` is the photo's, or PNG if that cannot be written."""
    suffix = "." + (format or "png").lower().removeprefix(".")
    if suffix == ".same":
        return photo.suffix if photo.suffix.lower() in FORMATS else ".png"
    require(suffix in FORMATS, f"the format must be png, jpg, tif, webp, bmp or same, not {format}")
    return suffix

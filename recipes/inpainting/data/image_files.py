"""Writing a fill back into a photo without disturbing the rest of it."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image

from toolkit import UserError, files, logger, require
from toolkit.data import to_rgb, white_level

FORMATS = {".png": "PNG", ".tif": "TIFF", ".tiff": "TIFF", ".webp": "WEBP", ".bmp": "BMP"}
FORMATS |= {".jpg": "JPEG", ".jpeg": "JPEG"}
_OPTIONS: dict[str, dict[str, Any]] = {
    "PNG": {"compress_level": 3},
    "TIFF": {"compression": "tiff_adobe_deflate"},
    "WEBP": {"lossless": True, "exact": True},
    "JPEG": {"quality": 95, "subsampling": 0},
}
_MODES = {
    "PNG": ("L", "LA", "RGB", "RGBA", "I;16", "I;16B", "P", "1"),
    "WEBP": ("RGB", "RGBA"),
    "BMP": ("L", "RGB", "P", "1"),
    "JPEG": ("L", "RGB", "CMYK"),
}


def pasted(image: Image.Image, filled: np.ndarray, hole: np.ndarray) -> Image.Image:
    """The photo with `filled` in its hole. A palette gives way to full colour; alpha stays."""
    if image.mode in ("1", "P", "PA") or (
        "transparency" in image.info and image.mode in ("L", "RGB")
    ):
        is_grey = image.mode in ("1", "L")
        image = image.convert(("L" if is_grey else "RGB") + "A" * image.has_transparency_data)
    fill = Image.fromarray(filled)
    if image.mode.startswith(("I", "F")):
        values = np.array(image)
        values[hole] = np.asarray(fill.convert("L"))[hole] * (white_level(image) / 255)
        result = Image.fromarray(values)
        result.info = image.info
        return result
    fill = fill.convert(image.mode)
    if image.mode in ("LA", "RGBA"):
        fill.putalpha(image.getchannel("A"))
    image.paste(fill, mask=Image.fromarray(hole))
    return image


def check_format(out: Path) -> None:
    require(out.suffix.lower() in FORMATS, f"{out} must end in one of {', '.join(FORMATS)}")


def save(image: Image.Image, out: Path, source: Path, hole: np.ndarray) -> None:
    """Losslessly where the format can be, with the source's colour profile and EXIF data."""
    kind = FORMATS[out.suffix.lower()]
    kept = {key: image.info[key] for key in ("icc_profile", "exif", "dpi") if image.info.get(key)}
    if image.mode not in _MODES.get(kind, [image.mode]):
        if Image.getmodebase(image.mode) != "RGB" or image.mode == "CMYK":
            kept.pop("icc_profile", None)  # It describes the old channels.
        if image.mode not in ("L", "LA", "1", "P") or (
            image.has_transparency_data and kind != "WEBP"
        ):
            logger.warning(
                f"{kind} cannot hold the {image.mode} pixels of {source}; a .tif output would"
            )
        has_alpha = image.has_transparency_data and kind == "WEBP"
        image = image.convert("RGBA") if has_alpha else Image.fromarray(to_rgb(image))
    try:
        with files.atomic(out) as partial:
            pixels_16_bit = (
                _read_16_bit_colour(source)
                if kind in ("PNG", "TIFF") and image.mode in ("RGB", "RGBA")
                else None
            )
            if pixels_16_bit is None:
                image.save(partial, kind, **_OPTIONS.get(kind, {}), **kept)
            else:
                pixels_16_bit[hole, :3] = np.asarray(image)[hole, :3] * np.uint16(257)
                _save_16_bit_colour(pixels_16_bit, partial, kind, kept.get("icc_profile"))
    except (OSError, ValueError) as error:
        raise UserError(
            f"cannot write {out}: {getattr(error, 'strerror', None) or error}"
        ) from None


def _read_16_bit_colour(source: Path) -> np.ndarray | None:
    """A 16-bit colour file's upright pixels, of which Pillow reads only the high bytes."""
    with Image.open(source) as image:
        if image.format not in ("PNG", "TIFF") or ";16" not in str(image.tile[0].args):
            return None
        # OpenCV turns a TIFF upright by itself.
        orientation = (
            image.getexif().get(ExifTags.Base.Orientation, 1) if image.format == "PNG" else 1
        )
    pixels = cv2.imdecode(np.fromfile(source, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None or pixels.ndim < 3:
        return None
    pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
    pixels = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    return np.flip(pixels, [(), (1,), (0, 1), (0,)][(orientation - 1) % 4]).copy()


def _save_16_bit_colour(pixels: np.ndarray, path: Path, kind: str, profile: bytes | None) -> None:
    if kind == "TIFF":
        import tifffile

        tifffile.imwrite(path, pixels, photometric="rgb", compression="zlib", iccprofile=profile)
        return
    kinds, data = (
        ([cv2.IMAGE_METADATA_ICCP], [np.frombuffer(profile, np.uint8)]) if profile else ([], [])
    )
    bgr = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
    cv2.imencodeWithMetadata(".png", bgr, kinds, data)[1].tofile(path)

"""A photo held in memory at its full depth, with the metadata that its result inherits."""

import struct
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Self

import cv2
import imagecodecs
import numpy as np
import pillow_heif
import tifffile
from PIL import ExifTags, Image

from recipes.inpainting.colour import stated_colour
from recipes.inpainting.compositing import Patch, alpha_of, composite, composite_deep, nearest_known
from recipes.inpainting.metadata import DESCRIPTIVE_KEYS, descriptive_metadata
from recipes.inpainting.writing import FORMATS, write_photo
from toolkit import UserError, files, logger
from toolkit.data import open_image, read_deep_tiff, to_rgb, upright, white_of

_HEAD_BYTES = 1 << 20


@dataclass(frozen=True)
class Picture:
    """An upright photo. A fill returns a new one, so nothing is lost between several fills."""

    image: Image.Image
    """The photo as Pillow can hold it. Its `info` has only the metadata that may be kept."""
    deep: np.ndarray | None = None
    """The exact pixels, if its file has more than 8 bits."""
    source: Path = Path("the image")

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """Read a file, and warn of whatever part of it cannot be kept."""
        path = files.user_path(path)
        image = open_image(path)
        try:
            with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
                head = file.read(_HEAD_BYTES)
                is_tiff = image.format in ("TIFF", None)  # Pillow did not open a deep one.
                exif, deep = (
                    _read_tiff(file, path, image) if is_tiff else _read_other(file, path, head)
                )
                info = descriptive_metadata(image, exif, path) | stated_colour(image, exif, head)
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(f"{path} cannot be read: {error}") from None
        if deep is not None and not is_tiff and deep.ndim == 3:
            image = Image.fromarray((deep >> 8).astype(np.uint8))  # Pillow misreads some layouts.
        elif deep is None and image.mode.startswith(("I", "F")):
            deep = np.array(image, np.float32 if image.mode == "F" else np.uint16)
        return cls(_plain_copy(image, info), deep, path)

    @classmethod
    def from_image(cls, image: Image.Image) -> Self:
        """Copy an upright Pillow image."""
        exif = image.getexif()
        info = descriptive_metadata(image, exif, cls.source) | stated_colour(image, exif, b"")
        deep = np.array(image) if image.mode.startswith(("I", "F")) else None
        return cls(_plain_copy(image, info), deep)

    @property
    def suffix(self) -> str:
        """Its file's suffix, or that of a format that holds its pixels if that is not written."""
        if self.source.suffix.lower() in FORMATS:
            return self.source.suffix
        return ".tif" if self.image.mode in ("CMYK", "F") else ".png"

    def colours(self, hole: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the uint8 RGB that `hole` is filled from, and the gain that brightened it."""
        rgb, gain = to_rgb(self.image), 1.0
        if self.deep is not None and rgb[~hole].max() < 64:
            # Data of 12 bits in a 16-bit file would leave the network 16 levels, all near black.
            channels = np.atleast_3d(self.deep)
            levels = channels[..., [0, 1, 2] if channels.shape[2] > 2 else [0, 0, 0]]
            if (peak := float(np.nan_to_num(levels[~hole]).max())) > 0:
                gain = white_of(levels) / peak
                rgb = (
                    np.nan_to_num(levels * np.float32(255 / peak))
                    .round()
                    .clip(0, 255)
                    .astype(np.uint8)
                )
        alpha = alpha_of(self.image)
        if alpha is not None and alpha[~hole].any() and not alpha[~hole].all():
            unknown = hole | (alpha == 0)  # The colour under a clear pixel is arbitrary.
            rgb[unknown] = nearest_known(rgb, unknown)
        return rgb, gain

    def patched(self, patch: Patch) -> Self:
        """Return a copy with `patch` laid over it."""
        deep = None if self.deep is None else composite_deep(self.deep.copy(), patch)
        return replace(self, image=composite(self.image.copy(), patch), deep=deep)

    def save(self, out: Path, *, overwrite: bool = False, strip_metadata: bool = False) -> None:
        """Write it in the format of the suffix of `out`, and warn of what that cannot hold."""
        files.require_replaceable(out, overwrite)
        dropped = DESCRIPTIVE_KEYS if strip_metadata else ()
        info = {str(key): value for key, value in self.image.info.items() if key not in dropped}
        if lost := write_photo(out, self.image, self.deep, info):
            logger.warning(f"{out.name} cannot hold this of {self.source}: {', '.join(lost)}")


def _plain_copy(image: Image.Image, info: dict[Any, Any]) -> Image.Image:
    """Copy `image` without its file's tags, which Pillow would save, and a colour key as alpha."""
    if image.has_transparency_data and image.mode in ("1", "L", "RGB", "P", "PA"):
        image = image.convert("LA" if image.mode in ("1", "L") else "RGBA")
    copy = image.copy()
    copy.info = info
    return copy


def _read_tiff(
    file: BinaryIO, path: Path, image: Image.Image
) -> tuple[Image.Exif, np.ndarray | None]:
    """Read a TIFF's EXIF and its pixels of over 8 bits, and add its IPTC data to `image.info`."""
    deep, exif = read_deep_tiff(path), Image.Exif()
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        _warn_of_frames(path, sum(not getattr(page, "is_reduced", False) for page in tiff.pages))
        page = tiff.pages.first
        image.info["iptc"] = page.tags.valueof("IPTCNAA")
        if deep is None and np.max(page.bitspersample) > 8:
            logger.warning(f"{path} is read with 8 bits, as it is neither grey nor RGB")
        if len(page.extrasamples) > 1 or tifffile.EXTRASAMPLE.UNSPECIFIED in page.extrasamples:
            logger.warning(f"the channels of {path} beyond its colour and alpha are left out")
    file.seek(0)
    with suppress(SyntaxError, struct.error):  # Pillow cannot read every BigTIFF's tags.
        exif.load_from_fp(file)
    return exif or image.getexif(), deep


def _read_other(file: BinaryIO, path: Path, head: bytes) -> tuple[Image.Exif, np.ndarray | None]:
    """Read the EXIF afresh, as turning an image upright rewrites it, and pixels of over 8 bits."""
    header: Any = Image.open(file)
    if header.format != "MPO":  # A JPEG's further pictures are previews and gain maps.
        _warn_of_frames(path, getattr(header, "n_frames", 1))
    bits, exif = _bit_depth(header, head), header.getexif()
    if bits <= 8:
        return exif, None
    if header.format == "HEIF":  # Its bits are shifted to the top of 16.
        heif = pillow_heif.open_heif(path, convert_hdr_to_8bit=False)
        pixels = np.asarray(heif)[:, : heif.size[0]] >> (16 - bits)
    elif header.format == "PPM":
        pixels = np.asarray(cv2.imdecode(np.fromfile(path, "u1"), cv2.IMREAD_UNCHANGED))[..., ::-1]
    else:
        decode = getattr(imagecodecs, f"{header.format.lower().replace('2000', '2k')}_decode")
        pixels = decode(path.read_bytes(), **({"index": 0} if header.format == "AVIF" else {}))
    white = header.tile[0].args[-1] if header.format == "PPM" else 2**bits - 1
    if white != 65535:
        pixels = (pixels * np.float32(65535 / white)).round().clip(0, 65535).astype(np.uint16)
    orientation = exif.get(ExifTags.Base.Orientation)
    return exif, upright(pixels, orientation if orientation in range(1, 9) else 1).copy()


def _bit_depth(header: Any, head: bytes) -> int:
    """Return the bits per channel of a file whose colour Pillow cuts to 8 bits."""
    match header.format:
        case "HEIF":
            return header.info["bit_depth"]
        case "PNG":
            return head[24]
        case "PPM" if header.mode == "RGB" and header.tile[0].codec_name != "raw":
            return header.tile[0].args[-1].bit_length()
        case "AVIF" if (box := head.find(b"av1C")) >= 0:
            return {0x40: 10, 0x60: 12}.get(head[box + 6] & 0x60, 8)
        case "JPEG2000" if (marker := head.find(b"\xff\x4f\xff\x51")) >= 0:
            return (head[marker + 42] & 0x7F) + 1
    return 8


def _warn_of_frames(path: Path, count: int) -> None:
    if count > 1:
        logger.warning(f"{path} has {count} pages or frames, and the result holds only the first")

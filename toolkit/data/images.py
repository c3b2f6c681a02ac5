"""Reading images as people really save them, and laying them out for a look."""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pillow_heif
from PIL import Image, ImageDraw, ImageFont, ImageOps

from toolkit import files
from toolkit.console import logger
from toolkit.data.sampling import SkipSample
from toolkit.data.tiff import MAX_PIXELS, open_deep_tiff, white_of

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".jp2", ".ppm", ".pgm", ".pbm", ".tga", ".heic", ".heif", ".hif"),
)
# By content, not by suffix. Pillow would otherwise hand a disguised EPS file to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "BMP", "GIF", "TIFF", "JPEG2000", "PPM", "TGA")

pillow_heif.register_heif_opener()


def list_images(folder: Path) -> list[str]:
    """List the images in a tree by their sorted relative names, and warn of all other files."""
    left_out: list[str] = []
    names = files.list_files(folder, IMAGE_SUFFIXES, left_out)
    if names:
        warn_of_left_out(folder, left_out)
    return names


def warn_of_left_out(source: object, names: Sequence[str]) -> None:
    if names:
        logger.warning(
            f"left out of {source}, as hidden or not an image of a known kind: "
            + files.count_and_name(names)
        )


def open_image(source: str | Path | bytes, name: object = None, at_least: int = 0) -> Image.Image:
    """Decode an image, upright by EXIF, in its own colour mode. Raises `SkipSample` if it cannot.

    Args:
        source: A file, or its bytes.
        name: What an error calls it.
        at_least: Decode a large JPEG at a fraction of its size, with sides no shorter than this.
    """
    name = name or ("an image" if isinstance(source, bytes) else source)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file,
        ):
            return open_deep_tiff(file) or _open_with_pillow(file, at_least)
    except Image.DecompressionBombError:
        raise SkipSample(f"{name} is over the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except Image.UnidentifiedImageError:
        raise SkipSample(f"{name} is not an image in a known format") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())
        raise SkipSample(f"{name} cannot be read: {cause}") from None


def _open_with_pillow(file: BinaryIO, at_least: int) -> Image.Image:
    with Image.open(file, formats=_FORMATS) as image:
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if at_least and image.format != "HEIF":  # That would be the file's small preview.
            image.draft(None, (at_least, at_least))
        if image.format == "PNG" and image.mode == "L" and "transparency" in image.info:
            # Pillow scales grey of 2 or 4 bits up to 8, but not the level that is transparent.
            white = {"L;2": 3, "L;4": 15}.get(str(image.tile[0].args), 255)
            image.info["transparency"] = (image.info["transparency"] & white) * 255 // white
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return image


def white_level(image: Image.Image) -> int:
    """Return the value of white in `image`, which has 16 or 32 bits."""
    return white_of(np.asarray(image))


def to_rgb(image: Image.Image) -> np.ndarray:
    """Convert an image of any colour mode to uint8 `[height, width, 3]`. Alpha is dropped."""
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips deep grey to white, where it should scale.
        grey = np.nan_to_num(np.asarray(image, np.float32) * (255 / white_level(image)))
        image = Image.fromarray(grey.round().clip(0, 255).astype(np.uint8))
    elif image.mode == "P":
        image = image.convert("RGBA")
    return np.array(image.convert("RGB"))


def read_rgb(source: str | Path | bytes, name: object = None, at_least: int = 0) -> np.ndarray:
    """Open an image as `open_image` does, and convert it as `to_rgb` does."""
    return to_rgb(open_image(source, name, at_least))


def contact_sheet(
    rows: Sequence[Sequence[np.ndarray]], titles: Sequence[str] = (), captions: Sequence[str] = ()
) -> np.ndarray:
    """Lay out a grid of images as one uint8 RGB image.

    Args:
        rows: uint8 images, grey or RGB, row by row.
        titles: One over each column.
        captions: One under each row.
    """
    gap, line = 4, 18
    height = max(cell.shape[0] for row in rows for cell in row) + gap + line * bool(captions)
    width = max(cell.shape[1] for row in rows for cell in row) + gap
    top = gap + line * bool(titles)
    sheet = Image.new("RGB", (gap + width * max(map(len, rows)), top + height * len(rows)), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for column, title in enumerate(titles):
        pen.text((gap + column * width, gap), title, "black", font)
    for number, row in enumerate(rows):
        for column, cell in enumerate(row):
            sheet.paste(Image.fromarray(cell), (gap + column * width, top + number * height))
    for number, caption in enumerate(captions):
        pen.text((gap, top + (number + 1) * height - line - gap // 2), caption, "black", font)
    return np.array(sheet)

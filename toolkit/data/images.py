"""Reading images as people really save them, and laying them out for a look."""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from toolkit.data.sampling import SkipSample

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".jp2", ".ppm", ".pgm", ".pbm", ".tga"),
)
MAX_PIXELS = 128_000_000
# By content, not by suffix. Pillow would otherwise hand a disguised EPS file to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "JPEG2000", "PPM", "TGA")


def open_image(source: str | Path | bytes, name: object = None, at_least: int = 0) -> Image.Image:
    """Decode an image, upright by EXIF, in its own colour mode. Raises `SkipSample` if it cannot.

    Args:
        source: A file, or its bytes.
        name: What an error calls it.
        at_least: Decode a large JPEG at a fraction of its size, with sides no shorter than this.
    """
    name = name or ("an image" if isinstance(source, bytes) else source)
    try:
        with warnings.catch_warnings(action="ignore"):
            file = io.BytesIO(source) if isinstance(source, bytes) else source
            with Image.open(file, formats=_FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                if at_least:
                    image.draft(None, (at_least, at_least))
                image.load()
                ImageOps.exif_transpose(image, in_place=True)
                return image
    except Image.DecompressionBombError:
        raise SkipSample(f"{name} is over the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except Image.UnidentifiedImageError:
        raise SkipSample(f"{name} is not an image in a known format") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise SkipSample(
            f"{name} cannot be read: {getattr(error, 'strerror', None) or error}"
        ) from None


def white_level(image: Image.Image) -> int:
    """The value of white in `image`, which has 16 or 32 bits."""
    return 65535 if image.mode.startswith("I") else 1 if np.asarray(image).max() <= 1 else 255


def to_rgb(image: Image.Image) -> np.ndarray:
    """`image`, of any colour mode, as uint8 `[height, width, 3]`. Alpha is dropped."""
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips deep grey to white, where it should scale.
        grey = np.nan_to_num(np.asarray(image, np.float32) * (255 / white_level(image)))
        image = Image.fromarray(grey.round().clip(0, 255).astype(np.uint8))
    elif image.mode == "P":
        image = image.convert("RGBA")
    return np.array(image.convert("RGB"))


def read_rgb(source: str | Path | bytes, name: object = None, at_least: int = 0) -> np.ndarray:
    """`to_rgb(open_image(source, name, at_least))`."""
    return to_rgb(open_image(source, name, at_least))


def contact_sheet(
    rows: Sequence[Sequence[np.ndarray]], titles: Sequence[str] = (), captions: Sequence[str] = ()
) -> np.ndarray:
    """A grid of images, as one uint8 RGB image.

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

"""Reading pictures as people really save them, and laying them out for a look."""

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
    """Decode a file or its bytes, upright by EXIF, in its own colour mode.

    With `at_least`, a large JPEG is decoded at a fraction of its size, with sides no shorter.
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
    """The value of white in an image of 16 or 32 bits."""
    return 65535 if image.mode.startswith("I") else 1 if np.asarray(image).max() <= 1 else 255


def to_rgb(image: Image.Image) -> np.ndarray:
    """uint8 `[height, width, 3]` from any colour mode. Alpha is dropped."""
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips deep grey to white, where it should scale.
        grey = np.nan_to_num(np.asarray(image, np.float32) * (255 / white_level(image)))
        image = Image.fromarray(grey.round().clip(0, 255).astype(np.uint8))
    elif image.mode == "P":
        image = image.convert("RGBA")
    return np.array(image.convert("RGB"))


def read_rgb(source: str | Path | bytes, name: object = None, at_least: int = 0) -> np.ndarray:
    return to_rgb(open_image(source, name, at_least))


def contact_sheet(
    rows: Sequence[Sequence[np.ndarray]], titles: Sequence[str] = (), captions: Sequence[str] = ()
) -> np.ndarray:
    """A grid of uint8 pictures, with a title over each column and a caption under each row."""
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

"""Decoded pixels, kept as JPEGs under `cache_dir`."""

from pathlib import Path

import numpy as np
from PIL import Image

from toolkit import SkipSample, UserError, files


def cache_key(path: Path, *details: object) -> str:
    """A name for what is made from the file `path`, which changes when the file does."""
    try:
        status = path.stat()
    except OSError as error:
        raise SkipSample(f"{path} cannot be read: {error.strerror}") from None
    return files.digest([path.absolute(), status.st_size, status.st_mtime_ns, *details])


def write_cached(path: Path, pixels: np.ndarray, quality: int = 95) -> None:
    try:
        with files.atomic(path, durable=False) as partial:
            Image.fromarray(pixels).save(partial, quality=quality)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}; see --cache_dir") from None

"""One clear message where MONAI or nibabel is not installed."""

import importlib.util

from toolkit import require


def has_extra() -> bool:
    return all(map(importlib.util.find_spec, ("monai", "nibabel")))


def require_extra() -> None:
    require(has_extra(), "3-D scans need the `segmentation` extra: pip install '.[segmentation]'")

"""Token-sparse 3-D segmentation. `docs/segmentation.md` lists the public names."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recipes.volumes.config import Config as Config
    from recipes.volumes.segmenter import Segmenter as Segmenter

_MODULES = {"Config": "config", "Segmenter": "segmenter"}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

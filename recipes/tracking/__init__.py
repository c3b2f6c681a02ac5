"""Single-object tracking with SiamABC. `docs/tracking.md` lists the public names."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recipes.tracking.online import Sighting as Sighting
    from recipes.tracking.online import Tracker as Tracker

__all__ = ["Sighting", "Tracker"]


def __getattr__(name: str) -> Any:
    # Lazy, so that `steadyloop --help` does not wait for torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.online"), name)

"""Inpainting with ZITS and LaMa. `docs/inpainting.md` describes the public names."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recipes.inpainting.inpainter import Inpainter

__all__ = ["Inpainter"]


def __getattr__(name: str) -> Any:
    # Lazy, so that `steadyloop --help` does not wait for torch.
    if name != "Inpainter":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from recipes.inpainting.inpainter import Inpainter

    return Inpainter

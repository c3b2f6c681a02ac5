"""Policies for Gymnasium environments. `docs/policy.md` lists the public names."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recipes.rl.trained import Policy as Policy

__all__ = ["Policy"]


def __getattr__(name: str) -> Any:
    # Lazy, so that `steadyloop --help` does not wait for torch.
    if name not in __all__:
        raise AttributeError(f"module 'recipes.rl' has no attribute {name!r}")
    from recipes.rl import trained

    return getattr(trained, name)
